"""The private names of PyTorch that we depend on. `make test-torches` tries them on other versions.

A plain alias keeps a function known to Dynamo, and costs no call.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, _decomp
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils._contextlib import context_decorator

_Function = TypeVar("_Function", bound=Callable[..., Any])

are_transforms_active = torch._C._are_functorch_transforms_active
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
DisableAutocast = torch._C._DisableAutocast
sdpa = torch._C._nn.scaled_dot_product_attention  # whatever has been assigned to its public name
# Runs a function, or each step of a generator, in a new context manager, as `@torch.no_grad()` does.
decorate: Any = context_decorator
leaves = _pytree.tree_leaves
map_only: Any = _pytree.tree_map_only
scoped_library = torch.library._scoped_library
cpu_flash_attention = torch._scaled_dot_product_flash_attention_for_cpu
_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
function_modes = torch.overrides._get_current_function_mode_stack  # from the bottom
_pop_function_mode, _push_function_mode = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
_is_grad_enabled, _is_deterministic = torch.is_grad_enabled, torch._C._get_deterministic_algorithms
_is_tracing_before_dispatch = functools.partial(  # such a mode is on no stack that `_dispatch_modes` counts
    torch._C._dispatch_tls_is_dispatch_key_included, torch.DispatchKey.PreDispatch
)

PER_THREAD_STREAM = 2  # what `current_stream` may give for many streams

# Builds without CUDA lack these.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# Takes a shape, strides and a dtype, and allocates on the current device without the dispatcher, as Inductor does.
empty_strided_cuda: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def is_tracing() -> bool:
    """Whether tensors may lack storage, or somebody wants to see every operator."""
    return torch.compiler.is_compiling() or _dispatch_modes() > 0 or _is_jit_tracing() or _is_tracing_before_dispatch()


def is_recorded() -> bool:
    """Whether a tracer is at work. A dispatch mode that only watches, such as a counter of FLOPs, does not count."""
    if _dispatch_modes() and any(map(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.__members__.values())):
        return True
    return _is_jit_tracing() or _is_tracing_before_dispatch()


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor whose class runs the operators itself."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_values(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    return not tensor.is_meta and not is_fake(tensor)


def eager_modes() -> Hashable:
    """Grad mode, determinism and autocast, or None under any tracer or transform but Dynamo, or in forward mode."""
    is_watched = _dispatch_modes() or _is_jit_tracing() or _is_tracing_before_dispatch()
    if is_watched or are_transforms_active() or forward_ad._current_level >= 0:
        return None
    return _is_grad_enabled(), _is_deterministic(), is_any_autocast_enabled() and _autocast_dtypes()


def is_plain_backward(gradient: Tensor) -> bool:
    """Whether nothing records, traces or transforms this backward pass, and no subclass wraps its gradient."""
    if type(gradient) is not Tensor and is_wrapper(gradient):
        return False
    is_watched = torch.compiler.is_dynamo_compiling() or _is_grad_enabled() or _dispatch_modes() or _is_jit_tracing()
    return not (is_watched or are_transforms_active() or forward_ad._current_level >= 0 or _is_legacy_batched(gradient))


def _autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cuda", "cpu")
    )


@contextlib.contextmanager
def allowing_transforms() -> Iterator[None]:
    """For a back end that uses torch.func on tensors of its own.

    If a dispatch mode has called its operator, the dispatcher skips torch.func's keys. And torch.func refuses to run
    among hooks for saved tensors, such as those of `save_on_cpu`.
    """
    keys = "FuncTorchDynamicLayerFrontMode", "FuncTorchGradWrapper", "FuncTorchDynamicLayerBackMode"
    with _without_hooks(), _not_skipping(*keys):
        yield


def _not_skipping(*keys: str) -> contextlib.AbstractContextManager[object]:
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in keys:
        excluded = excluded.remove(getattr(torch.DispatchKey, key))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


@contextlib.contextmanager
def _without_hooks() -> Iterator[None]:
    """Those for saved tensors."""
    autograd = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides operations on plain tensors from every mode, tracer and transform, and from autocast."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        DisableAutocast(),
    ):
        yield


class dispatching_to(_python_dispatch.TorchDispatchMode):  # noqa: N801  (as PyTorch names its context managers)
    """Gives a function each ATen operator, with its arguments, to run.

    An ordinary mode saves and restores flags of the whole process, which two threads would leave set.
    """

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def __enter__(self) -> None:
        _python_dispatch._push_mode(self)

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Its `apply`, without the Python around it, which serves torch.func and `setup_context`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(tensor: Tensor) -> int:
    """Counts the writes to its memory."""
    return tensor._version


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_onnx_exporting() -> bool:
    """After an error the exporter tries again under Dynamo, where `is_in_onnx_export` always says no."""
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def has_compiled_a_frame() -> bool:
    from torch._dynamo import convert_frame

    return convert_frame.FRAME_COUNTER > 0


def list_functions_for_dynamo() -> None:
    """It does so once, by name. If it found a replacement there, it would hide that function from every mode."""
    from torch._dynamo import trace_rules

    trace_rules.get_torch_obj_rule_map()
    torch.overrides.get_overridable_functions()


@contextlib.contextmanager
def before_each_compile(callback: Callable[[Any], None]) -> Iterator[None]:
    """It runs on the thread that compiles, before Dynamo looks at that thread's torch function modes."""
    from torch._dynamo import callback_handler

    callback_handler.register_start_callback(callback)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset` has removed it
            callback_handler.remove_start_callback(callback)


def insert_function_mode(mode: Any) -> None:
    """Under all others, since each takes the top one off when it ends. But a default device must stay lowest."""
    modes = function_modes()
    depth = int(bool(modes) and modes[0] is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None))
    _set_function_modes([*modes[:depth], mode, *modes[depth:]])


def remove_function_mode(mode: Any) -> None:
    _set_function_modes([other for other in function_modes() if other is not mode])


def _set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        _pop_function_mode()
    for mode in modes:
        _push_function_mode(mode)


def assume_constant_result(function: _Function) -> _Function:
    """Dynamo calls it once and does not trace it. The function of this name in `torch.compiler` imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def ragged_axis(jagged: Any) -> int:
    """Its size is a `SymInt`, but under Dynamo no test tells that from the others."""
    return jagged._ragged_idx


def known_length_bounds(jagged: Any) -> tuple[int | None, int | None]:
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """An operator's own definition in terms of others, whatever kernels have been registered over it."""
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Its result by way of simpler operators, or NotImplemented."""
    return _decomp.decomposition_table.get(operator, operator.decompose)(*args, **kwargs)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Records gradients, and saves tensors in the plain way, even in an operator's kernel or under checkpointing."""
    keys = "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"
    with _without_hooks(), _not_skipping(*keys), torch.enable_grad():
        yield


def gradients(result: Tensor, leaves: list[Tensor], upstream: Tensor) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, without the check of shapes for which that loads SymPy."""
    engine = torch.autograd.Variable._execution_engine
    with torch.autograd.set_detect_anomaly(False):
        return engine.run_backward((result,), (upstream,), False, False, (*leaves,), True, accumulate_grad=False)


def import_for_backward() -> None:
    """What autograd imports when it is first given an output's gradient: some 480 modules, most of them SymPy's."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch.fx.experimental.symbolic_shapes")


def forget_kernels(operator: Any) -> None:
    """The compiler's dispatcher remembers which keys had a kernel. After one has gone, it would drop the gradient."""
    operator._dispatch_cache.clear()


def functional_mode() -> type:
    """The dispatch mode in which a compiler turns writes into values."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def functional_base(view: Tensor) -> Tensor | None:
    """The tensor under a view in that mode."""
    from torch._higher_order_ops.auto_functionalize import get_base

    return get_base(view)
