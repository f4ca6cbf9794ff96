"""Makes the top-k kernels known to `signatures`, through which they are compiled, launched and interpreted."""

from undivided.backends.triton import signatures
from undivided.backends.triton.topk import arguments
from undivided.backends.triton.topk.kernels import backward, forward

FORWARD, BACKWARD = "topk_forward", "topk_backward"

# A new table, since another thread may be going through the old one. Coming last, these change no other cache key.
signatures.KERNELS = signatures.KERNELS | {
    FORWARD: (forward.topk_forward, arguments.ForwardArguments),
    BACKWARD: (backward.topk_backward, arguments.BackwardArguments),
}
