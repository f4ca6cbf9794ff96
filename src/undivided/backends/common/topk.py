"""What kernels for top-k attention need of a call: its lists, and whether V and its gradient lie within K's."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from undivided.backends.common.batches import Ints
from undivided.backends.common.broadcasting import steps
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import DROPOUT, MASK_BLOCKS, MASKS, SCORE_FUNCTIONS, TREES, Spec
from undivided.jit.structs import I32, I64, struct

_WORDS = dict.fromkeys(MASKS | MASK_BLOCKS, "mask") | dict.fromkeys(DROPOUT, "dropout")
_WORDS |= dict.fromkeys(TREES, "tree_mask")
_WORDS |= dict.fromkeys(SCORE_FUNCTIONS, "score function") | {"batch_shape": "mask or bias"}
# Autograd's nodes that only put a view's gradient in its place.
_VIEWS = frozenset({"SliceBackward0", "SplitBackward0", "SplitWithSizesBackward0", "AliasBackward0"})


@struct
class Lists:
    """`indices` as 32-bit words, so that one kernel reads both dtypes. Strides count words, and are 0 to broadcast."""

    words: Ints
    batch_stride: I64
    row_stride: I64
    head_stride: I64
    entry_stride: I64
    is_wide: I32  # an entry has a second word, and is empty unless that is 0
    count: I32  # entries in a list
    span: I32  # keys for each entry


def refusals(spec: Spec, features: frozenset[str]) -> Iterator[str]:
    """For kernels that have these features beside indices, and that add to their gradients atomically."""
    for word in sorted({_WORDS.get(feature, feature) for feature in spec.features - features}):
        yield f"takes no {word} together with indices"
    if spec.options.deterministic and spec.options.needs_grad:
        yield "gives no deterministic gradients with indices: queries add to dK and dV atomically, in any order"


def span(problem: Problem, sizes: Sizes) -> int:
    """Stands for `index_block`. Of a block longer than the keys, only entry 0 is not empty."""
    return min(problem.options.index_block, sizes.seq_k)


def places(problem: Problem, sizes: Sizes) -> int:
    """The length of a list in keys, with those of its empty entries."""
    assert problem.indices is not None
    return problem.indices.shape[-1] * span(problem, sizes)


def geometry(indices: Tensor) -> tuple[object, ...]:
    """All that `lay_out` reads of them."""
    return indices.shape, indices.stride(), indices.dtype


def lay_out(lists: Lists, problem: Problem, sizes: Sizes) -> None:
    """Fills all but the address."""
    indices = problem.indices
    assert indices is not None
    words = indices.itemsize // 4
    strides = [words * step for step in (0, *steps(indices))[-4:]]
    lists.batch_stride, lists.row_stride, lists.head_stride, lists.entry_stride = strides
    lists.is_wide, lists.count, lists.span = words - 1, indices.shape[-1], span(problem, sizes)


def v_starts_like_k(problem: Problem) -> bool:
    """Whether V lies in K's first channels, if it has no more than K. A copy of K holds it then too."""
    return problem.v.data_ptr() == problem.k.data_ptr() and problem.v.stride() == problem.k.stride()


def v_descends_from_k(problem: Problem) -> bool:
    """For a V that lies in K: whether autograd would add its gradient to K's. It would not for a detached one."""
    k, v = problem.k, problem.v
    node: Any = None if v.retains_grad else v.grad_fn
    while node is not None and node.name() in _VIEWS:
        ((node, output),) = node.next_functions
        if getattr(node, "variable", None) is k or (node is not None and (node, output) == (k.grad_fn, k.output_nr)):
            return True
    return v is k
