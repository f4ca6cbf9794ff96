"""Top-k attention, in which each query has a list of the keys, or blocks of keys, that it sees."""
