"""What the back ends that borrow PyTorch's kernels (`cudnn`, `flash` and `efficient`) have in common."""
