"""The kernels for short sequences. `tiles` says which calls get them, and `choice` sends each call to its pass."""
