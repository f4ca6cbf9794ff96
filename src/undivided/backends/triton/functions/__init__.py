"""Score functions, which become Triton functions that the kernels call. Only `modules` and `library` import Triton."""
