"""How long keys are cut into chunks for a few queries, so that they keep every SM busy."""

# Under `deterministic`, a sequence's chunks follow from its own lengths.
FIXED_CHUNK_KEYS = 1024
MOST_FIXED_CHUNKS = 16
MOST_FIXED_QUERIES = 4  # since every sequence then needs slots of its own
