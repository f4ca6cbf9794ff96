"""Score functions, which become Triton functions that the kernels call. Only `modules` and `library` import Triton."""

from collections.abc import Iterator

from undivided.backends.common.expressions import lowering, tensors
from undivided.backends.triton.arguments import MOST_SCORE_ARGUMENTS
from undivided.backends.triton.functions.operations import has_code
from undivided.core.spec import Spec


def refusals(spec: Spec) -> Iterator[str]:
    function, needs_grad = spec.score, spec.options.needs_grad
    if function is None:
        return
    yield from tensors.refusals(spec)
    if reason := lowering.obstacle(function, needs_grad, has_code):
        yield reason
    elif len(lowering.lower(function, needs_grad).arguments()) > MOST_SCORE_ARGUMENTS:
        yield f"takes a score function whose tensors have at most {MOST_SCORE_ARGUMENTS} addresses, sizes and strides"
