"""A kernel's parameters, worked out from the struct of its arguments.

The kernel sees a struct as a named tuple. Its compiled code takes the scalars in those tuples, depth first.
"""

import collections
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from undivided.backends.common.expressions import lowering
from undivided.backends.triton import arguments
from undivided.backends.triton.configs import Config
from undivided.backends.triton.kernels import backward, forward, masks, trees
from undivided.backends.triton.topk import arguments as topk_arguments
from undivided.backends.triton.topk.kernels.backward import topk_backward
from undivided.backends.triton.topk.kernels.forward import topk_forward
from undivided.backends.triton.variants import Variant
from undivided.jit.structs import Field

# Each kernel's function, whose last parameter is its constants, and the struct that holds the others.
KERNELS: dict[str, tuple[Any, Any]] = {
    "forward": (forward.forward, arguments.ForwardArguments),
    "merge": (forward.merge, arguments.ForwardArguments),
    "backward": (backward.backward, arguments.BackwardArguments),
    "make_bits": (masks.make_bits, arguments.MaskBitsArguments),
    "make_plan": (masks.make_plan, arguments.MaskPlanArguments),
    "make_depths": (trees.make_depths, arguments.DepthsArguments),
    "topk_forward": (topk_forward, topk_arguments.ForwardArguments),
    "topk_backward": (topk_backward, topk_arguments.BackwardArguments),
}
_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Scalar:
    name: str  # with dots
    path: tuple[int, ...]  # through the tuples
    offset: int  # in the arguments
    ctype: Any
    type: str  # as Triton writes it
    divisor: int | None  # of its value, which for a pointer counts bytes

    @property
    def size(self) -> int:
        return ctypes.sizeof(self.ctype)

    def read(self, arguments_address: int) -> Any:
        return self.ctype.from_address(arguments_address + self.offset).value


def parameters(config: Config, convert: Callable[[Scalar], Any]) -> tuple[Any, ...]:
    """Those before the constants, with what `convert` makes of each scalar."""
    return tuple(_converted(x, convert) for x in _parameters(config.function, config.variant))


def scalars(config: Config) -> list[Scalar]:
    """In the order in which the compiled kernel takes them."""
    return [*_flat(_parameters(config.function, config.variant))]


def _converted(tree: Any, convert: Callable[[Scalar], Any]) -> Any:
    if isinstance(tree, Scalar):
        return convert(tree)
    return getattr(tree, "_make", tuple)(_converted(x, convert) for x in tree)


def _flat(trees: tuple[Any, ...]) -> Iterator[Scalar]:
    for tree in trees:
        yield from [tree] if isinstance(tree, Scalar) else _flat(tree)


@functools.cache
def _parameters(name: str, variant: Variant) -> tuple[Any, ...]:
    def visit(owner: Any, field: Field, prefix: str, path: tuple[int, ...], start: int, dtypes: dict[str, Any]) -> Any:
        offset, kind = start + getattr(owner, field.name).offset, field.ctype
        if kind is arguments.ScoreArguments:
            nodes = lowering.lower(variant.score, name == "backward").arguments() if variant.score else []
            return tuple(
                Scalar(f"{field.name}.{n}", (*path, n), offset + 8 * n, ctypes.c_int64, "i64", None)
                for n in range(len(nodes))
            )
        if hasattr(kind, "FIELDS"):
            prefix += f"{field.name}."
            dtypes = dtypes | {"T": dtypes.get(field.cpp_type.partition("<")[2].removesuffix(">"))}
            members = (visit(kind, x, prefix, (*path, n), offset, dtypes) for n, x in enumerate(kind.FIELDS))
            return _named_tuple(kind)._make(members)
        is_pointer, divisor = field.cpp_type.endswith("*"), None
        if field.name in getattr(owner, "ALIGNED", ()):
            element = dtypes[_element(owner.FIELDS[0])]
            vector = variant.vector(element) if owner is arguments.Rows else 16 // element.itemsize
            divisor = vector * element.itemsize if is_pointer else vector
        return Scalar(
            prefix + field.name, path, offset, kind, "*" * is_pointer + _TYPES[dtypes[_element(field)]], divisor
        )

    function, holder = KERNELS[name]
    fields = {field.name: field for field in holder.FIELDS}
    return tuple(visit(holder, fields[x], "", (n,), 0, _dtypes(variant)) for n, x in enumerate(function.arg_names[:-1]))


def _element(field: Field) -> str:
    return field.cpp_type.removeprefix("const ").removesuffix("*")


def _dtypes(variant: Variant) -> dict[str, torch.dtype]:
    """FP8 comes as bytes, since Triton has that type only for the cards that convert it."""
    return {
        "u8": torch.uint8,
        "int": torch.int32,
        "i64": torch.int64,
        "float": torch.float32,
        "Element": variant.dtype,
        "Q": torch.uint8 if variant.fp8_q else variant.dtype,
        "KV": torch.uint8 if variant.fp8 else variant.dtype,
        "B": variant.bias or torch.float32,
    }


@functools.cache
def _named_tuple(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, [field.name for field in kind.FIELDS])
