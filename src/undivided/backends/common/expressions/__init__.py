"""A score function and its derivatives as a graph of primitives, from which a back end writes its kernels' code."""
