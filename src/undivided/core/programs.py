"""A traced function of one score, as text that an operator can carry, and its evaluation in PyTorch.

Exported programs store the text, so its form may only grow. It is a JSON list of steps `[op, args, kwargs, dtype]`.
Values 0 to 4 are the score, b, h, p and j. Each step makes the next value, and the last is the result. An argument
`[n]` means value n. The dtype is that of the step's value: "float" for that of the scores, or PyTorch's name for it.

op          args
load        the number of a tensor, and an index for each of its axes
size        the number of a tensor, and an axis
constant    a number
cast        a value
detach      a value
add.Tensor  and so on: those of that pointwise ATen operator
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

INPUTS = 5
_OWN = frozenset({"load", "size", "constant", "cast", "detach"})
# Pointwise, but not tagged so in every version of PyTorch.
_UNTAGGED = frozenset({
    "floor_divide", "log_sigmoid", "gelu", "elu", "celu", "mish", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu",
    "softplus", "silu", "threshold", "heaviside", "logaddexp", "logaddexp2", "__lshift__", "__rshift__", "rsub",
})  # fmt: skip
_DIVISIONS = ("floor_divide.", "remainder.", "fmod.", "div.")

Read = Callable[[int, tuple[Tensor, ...]], Tensor]  # from a tensor's number and valid indices to its elements


class Step(NamedTuple):
    op: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    dtype: str


def is_pointwise(operator: Any) -> bool:
    name = operator.__name__.partition(".")[0]
    if operator.namespace != "aten" or operator.__name__.endswith("out"):
        return False
    return name in _UNTAGGED or (torch.Tag.pointwise in operator.tags and not name.endswith("_"))


def operator_named(name: str) -> Any:
    """Such as "add.Tensor", or None."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload, None)


def text(steps: Sequence[Step]) -> str:
    """Without the steps that the last does not need."""
    needed = {INPUTS + len(steps) - 1, *range(INPUTS)}
    for number in reversed(range(INPUTS, INPUTS + len(steps))):
        if number in needed:
            needed.update(_references(steps[number - INPUTS]))
    renumbered = {old: new for new, old in enumerate(sorted(needed))}

    def moved(x: Any) -> Any:
        return [renumbered[x[0]]] if isinstance(x, list) else x

    kept = [steps[number - INPUTS] for number in renumbered if number >= INPUTS]
    kept = [Step(op, [*map(moved, args)], {k: moved(x) for k, x in kw.items()}, to) for op, args, kw, to in kept]
    return json.dumps(kept, separators=(",", ":"))


@functools.lru_cache(1024)
def steps_of(program: str) -> tuple[Step, ...]:
    steps = tuple(Step(*step) for step in json.loads(program))
    for op in {step.op for step in steps} - _OWN:
        if (operator := operator_named(op)) is None or not is_pointwise(operator):
            raise NotImplementedError(f"this score function needs {op}; upgrade Undivided and PyTorch")
    return steps


def reads(program: str, value: int) -> bool:
    return any(value in _references(step) for step in steps_of(program))


def _references(step: Step) -> list[int]:
    return [x[0] for x in (*step.args, *step.kwargs.values()) if isinstance(x, list)]


def evaluate(program: str, inputs: Sequence[Tensor], tensors: Sequence[Tensor], read: Read | None = None) -> Tensor:
    """The inputs have four axes and broadcast together. So does the result, which may be one of them."""
    steps, last_uses = steps_of(program), _last_uses(program)
    values, floats = dict(enumerate(inputs)), inputs[0].dtype

    def value(x: Any) -> Any:
        return values[x[0]] if isinstance(x, list) else x

    def constant(number: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.full((1, 1, 1, 1), number, dtype=dtype, device=inputs[0].device)

    for at, step in enumerate(steps):
        args, dtype = [*map(value, step.args)], floats if step.dtype == "float" else getattr(torch, step.dtype)
        if step.op == "load":
            tensor, given = tensors[args[0]], [x if isinstance(x, Tensor) else constant(x) for x in args[1:]]
            indices = tuple(map(_valid_index, given, tensor.shape))
            result = (tensor[indices] if read is None else read(args[0], indices)).to(dtype)
            result = result if result.ndim else result.view(1, 1, 1, 1)
        elif step.op == "size":
            result = constant(tensors[args[0]].shape[args[1]])
        elif step.op == "constant":
            result = constant(args[0], dtype)
        elif step.op == "cast":
            result = args[0].to(dtype)
        elif step.op == "detach":
            result = args[0].detach()
        else:
            result = apply(step.op, args, {name: value(x) for name, x in step.kwargs.items()}, dtype)
        values[INPUTS + at] = result
        for number in last_uses[at]:
            del values[number]
    return result


@functools.lru_cache(1024)
def _last_uses(program: str) -> list[list[int]]:
    """For each step, the values that no later one needs."""
    steps = steps_of(program)
    last = {number: at for at, step in enumerate(steps) for number in _references(step)}
    return [[number for number in set(_references(step)) if last[number] == at] for at, step in enumerate(steps)]


def _valid_index(index: Tensor, size: int) -> Tensor:
    index = index.long()
    return torch.where(index < 0, index + size, index).clamp(0, size - 1)


def apply(op: str, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """One step that is an ATen operator."""
    if dtype.is_floating_point:
        # Left to itself, PyTorch would turn integers into its default dtype.
        has_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in args)
        args = [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() == has_floats else x for x in args]
    elif op.startswith(_DIVISIONS) and isinstance(args[1], Tensor):
        args[1] = args[1].masked_fill(args[1] == 0, 1)  # a CPU would raise, even for a pair that is hidden
    return operator_named(op)(*args, **kwargs).to(dtype)
