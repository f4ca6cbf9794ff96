"""The back ends. Each is a module that fits `Backend`, and `dispatch` chooses among them."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from undivided.core import devices
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import Spec

NAMES = ("hopper", "cudnn", "flash", "triton", "efficient", "blockwise", "math")


class Backend(Protocol):
    """A back end with kernels of its own also has `plan(spec) -> Plan`. Any other is itself the `Plan` of every spec.

    No refusal depends on values, strides or addresses: the backward pass of a traced call must arrive at the same
    choice.
    """

    FEATURES: frozenset[str]  # those of `Spec.features` that it has. It is never given a call with any other

    def refusals(self, spec: Spec) -> Iterator[str]:
        """Every other reason why it cannot run a call of this kind, or is known to get it wrong."""

    def size_refusals(self, problem: Problem, sizes: Sizes) -> Iterator[str]:
        """The reasons that depend on shapes, or on which tensors need a gradient. Every call asks for these."""


class Plan(Protocol):
    """Runs the problems of one spec. Only those of a back end's `plan` may have axes that are not canonical.

    The `forward` of such a one also takes the caller's `out`.
    """

    def forward(self, problem: Problem) -> Result:
        """Run a problem that was not refused. Its batch, Sq and Sk are at least 1."""

    def backward(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        """The upstream gradients have any strides. `d_lse` is None unless `return_lse`.

        `requires_grad` says whether the gradients of the bias, the sinks and the score's tensors are wanted.

        Unless it `recomputes`, it takes the probabilities from the result's stats, or without those from its LSE, and
        dO . O from its output. A row's may come from a call with the same query and scoring over other keys.
        """


def known_name(argument: str, name: str) -> str:
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(NAMES)}, got {name!r}")
    return name


def recomputes(name: str, lse: Tensor) -> bool:
    """Whether a back end's `backward`, given this LSE, would run the forward again in place of reading its result."""
    if name == "flash" and devices.describe(lse.device) is None:
        from undivided.backends.borrowed.flash import cpu

        return cpu.recomputes(lse)
    return name == "math"
