"""Runs a user's function once on scalars that stand in for its arguments, and records it as a program.

A torch function mode sees what the function does with whole tensors: indexing, and reading sizes. For all else a
dispatch mode lists the ATen operators, as in `make_fx`. That tracer itself would fix the sizes that are 0 or 1, and
patches `nn.Module` for every thread while it runs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from undivided.core import checks, programs, torch_internals
from undivided.core.programs import Step

_INTEGERS = (*checks.INTEGERS, torch.int16, torch.int8, torch.uint8)
DTYPES = (*checks.FLOATS, *_INTEGERS, torch.bool)

_CPU = torch.device("cpu")
_FACTORIES = frozenset({"tensor", "as_tensor", "scalar_tensor", "full", "zeros", "ones"})
_TABLES = frozenset({"arange", "linspace", "logspace", "eye"})
_CONSTANTS = frozenset({
    "lift_fresh", "scalar_tensor", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like", "new_full",
    "new_zeros", "new_ones",
})  # fmt: skip
_COPIES = frozenset({"alias", "clone", "_to_copy"})
_SIZES = frozenset({"shape", "size", "numel"})
_FACTS = frozenset({"dtype", "ndim", "dim", "is_floating_point"})
_BRANCHES = frozenset({"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"})
_CLAMPS = frozenset({"clamp", "clip", "clamp_", "clip_"})


def of_function(fn: Callable[..., Any], kinds: Sequence[tuple[torch.dtype, int]]) -> str:
    """For `fn(score, b, h, p, j, *tensors)`, with the dtype and rank of each tensor."""
    recorder = _Recorder("a score function", _CPU, lifts=False, is_score=True)
    with torch_internals.unobserved():
        tensors = [torch.ones((1,) * rank, dtype=dtype, device=_CPU) for dtype, rank in kinds]
    recorder.tensors += tensors
    return recorder.program(lambda *inputs: fn(*inputs, *tensors))


def of_closure(
    name: str, fn: Callable[..., Any], device: torch.device, is_score: bool
) -> tuple[str, tuple[Tensor, ...]]:
    """For `fn(score, b, h, p, j)`, which brings tensors of its own. What it does with those alone is simply run.

    One that is no score returns a boolean, and its floats keep their dtypes: a rounding could turn a comparison.
    """
    recorder = _Recorder(name, device, lifts=True, is_score=is_score)
    return recorder.program(fn), tuple(recorder.tensors)


def moved(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    """Those of a closure. PyTorch takes a scalar from the CPU beside tensors on any device."""
    return tuple(x if x.ndim else x.to(device) for x in tensors)


class _Recorder(TorchFunctionMode):
    def __init__(self, name: str, device: torch.device, lifts: bool, is_score: bool) -> None:
        super().__init__()
        self._name, self._device, self._lifts, self._is_score = name, device, lifts, is_score
        self.tensors: list[Tensor] = []
        self._steps: list[Step] = []
        # By the id of a stand-in, which is kept so that no other object gets that id.
        self._values: dict[int, tuple[int, Tensor]] = {}
        self._partly_indexed: dict[int, tuple[Tensor, tuple[Any, ...], Tensor]] = {}
        self._unseen: list[Any] = []
        self._aliased: set[int] = set()
        self._versions: dict[int, int] = {}  # of the tensors, when each was first read

    def program(self, fn: Callable[..., Any]) -> str:
        with torch_internals.unobserved():
            inputs = [torch.ones((), dtype=x, device=_CPU) for x in (torch.float32, *[torch.int64] * 4)]
        self._values = {id(x): (number, x) for number, x in enumerate(inputs)}
        with torch_internals.set_forward_grad_enabled(True), torch_internals.dispatching_to(self._watch), self:
            result = fn(*inputs)
        if self._unseen:
            raise NotImplementedError(f"{self._name} runs {self._unseen[0]} in TorchScript or C++, which hides it")
        if any(torch_internals.version(self.tensors[number]) != seen for number, seen in self._versions.items()):
            raise NotImplementedError(f"{self._name} writes to a tensor that it has read; make a new one")
        with torch_internals.unobserved():
            if isinstance(result, (int, float)):
                result = self._constant(result)
            if not isinstance(result, Tensor) or result.ndim:
                got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                raise TypeError(f"{self._name} must return one number for its one pair, got {got}")
            if (result.dtype == torch.bool) == self._is_score:
                wanted = "a score; hide a key with where(visible, score, -inf)" if self._is_score else "a boolean"
                raise TypeError(f"{self._name} returns {result.dtype}, but must return {wanted}")
            self._step("cast", [self._value(result, "return")], {}, torch.float32 if self._is_score else torch.bool)
        return programs.text(self._steps)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = [x for x in torch_internals.leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_traced = any(map(self._is_stand_in, tensors))
        if name == "_set_grad_enabled":
            raise NotImplementedError(f"{self._name} cannot switch gradients on or off; use detach")
        if self._lifts and not is_traced and (tensors or _makes_a_table(name, args)):
            return func(*args, **kwargs)
        if not torch_internals.is_forward_grad_enabled():  # as within the forward of a Function
            raise NotImplementedError(f"{self._name} uses an autograd.Function, whose backward it would lose")
        if name == "__set__":
            self._refuse(f"an assignment to {func.__self__.__name__}")
        if self._lifts:  # the sizes of an export
            as_tensor = functools.partial(torch.full, (), device=self._device)
            args, kwargs = torch_internals.map_only((torch.SymInt, torch.SymFloat), as_tensor, (args, kwargs))
        with torch_internals.unobserved():
            if name == "device":
                return self._device
            if name in _FACTS:
                return func(*args, **kwargs)
            if name in _BRANCHES:
                self._refuse_branch()
            if name == "__getitem__" and args[0].ndim:
                return self._indexed(*args)
            if name in _SIZES and args[0].ndim:
                return self._sizes(name, *args, **kwargs)
            if name == "new_tensor":
                func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype} | kwargs
            if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
                func, args = Tensor.to, (args[0], args[1].dtype)
            args, kwargs = torch_internals.map_only(Tensor, lambda x: self._value(x, name), (args, kwargs))
            if name in _CLAMPS:  # one bound that is a number would make PyTorch read the other's value
                args, kwargs = [*map(self._bound, args)], {key: self._bound(x) for key, x in kwargs.items()}
            if name in _FACTORIES or "device" in kwargs:
                kwargs = kwargs | {"device": _CPU}
            with torch_internals.dispatching_to(self._record):
                result = func(*args, **kwargs)
        if isinstance(result, Tensor) and id(result) not in self._values:  # no operator made it
            self._refuse(name)
        return result

    def _is_stand_in(self, x: object) -> bool:
        return id(x) in self._values or id(x) in self._partly_indexed

    def _watch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gets the operators that pass the function mode by. They would compute with a stand-in's own value."""
        if any(map(self._is_stand_in, torch_internals.leaves((args, kwargs)))):
            self._unseen.append(operator)  # TorchScript would drop the message of an error
        return operator(*args, **kwargs)

    def _record(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, _, overload = operator.__name__.partition(".")
        if name == "_local_scalar_dense":
            self._refuse_branch()
        if name in _CONSTANTS:
            made = operator(*args, **kwargs)
            if made.ndim:
                raise NotImplementedError(f"{self._name} cannot make a tensor with axes; pass it one")
            is_exact = made.dtype == torch.float32 and isinstance(args[-1], float)  # for a call in float64
            return self._constant(args[-1] if is_exact else made.item(), made.dtype)
        if name in _COPIES:
            dtype = kwargs.get("dtype") or args[0].dtype
            return self._step("cast", [self._step("cast", args[:1], {}, dtype, widens=False)], {}, dtype)
        if name == "detach":
            result = self._step("detach", args, {}, args[0].dtype)
            self._aliased |= {id(args[0]), id(result)}
            return result
        if name == "log_sigmoid_forward":
            return (self._record(torch.ops.aten.log_sigmoid.default, args, {}),) * 2
        if name == "masked_fill":
            value = args[2] if isinstance(args[2], Tensor) else self._constant(args[2])
            return self._step("where.self", (args[1], value, args[0]), {}, args[0].dtype)
        if (pure := _out_of_place(name, overload)) is not None:
            if id(args[0]) in self._aliased:
                raise NotImplementedError(f"{self._name} uses {name} on a value that shares memory through detach")
            result = self._step("cast", [self._record(pure, args, kwargs)], {}, args[0].dtype)
            self._values[id(args[0])] = self._values[id(result)][0], args[0]
            return args[0]
        if not programs.is_pointwise(operator) or not isinstance(made := operator(*_alike(args), **kwargs), Tensor):
            self._refuse(name)
        return self._step(operator.__name__, args, kwargs, made.dtype)

    def _step(
        self, op: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype, widens: bool = True
    ) -> Tensor:
        """Returns the stand-in for its value. In a score function, that is at least as wide as the scores."""
        if dtype not in DTYPES:
            self._refuse(str(dtype))
        is_float = self._is_score and (dtype == torch.float32 or (widens and dtype in (torch.float16, torch.bfloat16)))
        kind = "float" if is_float else str(dtype).removeprefix("torch.")
        self._steps.append(
            Step(op, [*map(self._encoded, args)], {k: self._encoded(x) for k, x in kwargs.items()}, kind)
        )
        stand_in = torch.ones((), dtype=torch.float32 if is_float else dtype, device=_CPU)
        self._values[id(stand_in)] = programs.INPUTS + len(self._steps) - 1, stand_in
        return stand_in

    def _encoded(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            # PyTorch wraps some of the numbers that it is given.
            return [self._values[id(x if id(x) in self._values else self._constant(x.item(), x.dtype))][0]]
        if x is not None and not isinstance(x, (int, float, str)):
            self._refuse(f"an argument of type {type(x).__name__}")
        return x

    def _constant(self, number: Any, dtype: torch.dtype | None = None) -> Tensor:
        plain = torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float32
        return self._step("constant", [number], {}, dtype or plain)

    def _bound(self, x: Any) -> Any:
        return self._constant(x) if isinstance(x, (int, float)) else x

    def _value(self, x: Tensor, use: str) -> Tensor:
        """A tensor without axes needs no index."""
        if id(x) in self._values:
            return x
        if x.ndim:
            self._number(self._partly_indexed.get(id(x), (x,))[0])
            raise NotImplementedError(
                f"{self._name} calls {use} on a tensor with axes, but works on one score at a time; "
                "give each axis an index first, or do that before the call"
            )
        return self._step("load", [self._number(x)], {}, x.dtype)

    def _number(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.tensors):
            if known is tensor:
                return number
        if not self._lifts:
            raise TypeError(
                f"{self._name} closes over a tensor of shape {tuple(tensor.shape)}, whose later values it would miss; "
                "make it a parameter after j, and pass it"
            )
        self.tensors.append(checks.tensor(f"each tensor of {self._name}", tensor, DTYPES))
        if not tensor.is_inference():
            self._versions[len(self.tensors) - 1] = torch_internals.version(tensor)
        return len(self.tensors) - 1

    def _indexed(self, x: Tensor, index: Any) -> Tensor:
        tensor, earlier, _ = self._partly_indexed.get(id(x), (x, (), x))
        indices = (*earlier, *map(self._index, index if isinstance(index, (tuple, list)) else (index,)))
        number, missing = self._number(tensor), tensor.ndim - len(indices)
        if missing < 0:
            raise IndexError(f"{self._name} gives {len(indices)} indices to a tensor of {tensor.ndim} axes")
        if missing == 0:
            return self._step("load", [number, *indices], {}, tensor.dtype)
        stand_in = torch.ones((1,) * missing, dtype=tensor.dtype, device=_CPU)
        self._partly_indexed[id(stand_in)] = tensor, indices, stand_in
        return stand_in

    def _index(self, x: Any) -> Any:
        if isinstance(x, Tensor) and x.dtype in _INTEGERS:
            value = self._value(x, "indexing")
            return self._step("cast", [value], {}, torch.int64)  # a copy, which a later `+=` does not change
        if type(x) is not int:
            got = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise NotImplementedError(f"{self._name} may index a tensor only with integers, got {got}")
        return x

    def _sizes(self, name: str, x: Tensor, dim: int | None = None) -> Any:
        tensor, earlier, _ = self._partly_indexed.get(id(x), (x, (), x))
        number, axes = self._number(tensor), range(len(earlier), tensor.ndim)
        sizes = tuple(self._step("size", [number, axis], {}, torch.int64) for axis in axes)
        if name == "numel":
            with torch_internals.dispatching_to(self._record):
                return math.prod(sizes)
        return sizes if dim is None else sizes[dim]

    def _refuse(self, name: str) -> NoReturn:
        raise NotImplementedError(f"{self._name} uses {name}, which is no pointwise operation on one score")

    def _refuse_branch(self) -> NoReturn:
        raise TypeError(
            f"{self._name} needs the value of a tensor or a size in Python, as `if`, `and`, `min` and `math` do; "
            "use torch.where, &, torch.minimum and PyTorch's other operations"
        )


def _makes_a_table(name: str, args: Sequence[Any]) -> bool:
    """For a function that gets no tensor. A scalar becomes a constant, and random numbers would be drawn only once."""
    if name not in _FACTORIES:
        return name in _TABLES
    first = args[0] if args else ()
    return len(first) > 0 if isinstance(first, (tuple, list)) else name in ("zeros", "ones")


def _alike(args: Sequence[Any]) -> Sequence[Any]:
    """Some operators take only floats of one dtype, and the stand-in for a score in float64 is float32."""
    if not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in args):
        return args
    return [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]


def _out_of_place(name: str, overload: str) -> Any:
    """The twin of an operator that writes to its first argument, or None."""
    if name.startswith("__i"):
        return programs.operator_named(f"__{name[3:]}.{overload}")
    is_in_place = name.endswith("_") and not name.startswith("__")
    return programs.operator_named(f"{name[:-1]}.{overload}") if is_in_place else None
