"""Tells a kernel where a score function's tensors and their gradients lie."""

from collections.abc import Sequence

from torch import Tensor

from undivided.backends.common.expressions import lowering, tensors
from undivided.backends.triton.arguments import ScoreArguments
from undivided.core.spec import ScoreFunction


class FunctionWriter:
    def __init__(self, function: ScoreFunction, with_derivatives: bool, arguments: ScoreArguments) -> None:
        self._function, self._learns = function, with_derivatives and function.learns
        self._nodes, self._words = lowering.lower(function, with_derivatives).arguments(), arguments.words

    def __call__(self, given: Sequence[Tensor]) -> tensors.Sums | None:
        """Returns the sums of the gradients, if the kernels add to any."""
        sums = tensors.Sums(self._function, given) if self._learns else None
        self._words[: len(self._nodes)] = tensors.values(self._nodes, given, sums)
        return sums
