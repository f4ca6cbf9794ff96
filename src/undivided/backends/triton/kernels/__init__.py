"""The Triton code. `c` is always the `Constants` of the kernel."""
