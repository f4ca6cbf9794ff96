"""The Triton code of top-k attention. It has the conventions of the dense kernels, and is built from their parts."""
