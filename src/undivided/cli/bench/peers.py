"""Other people's kernels as contenders, each called in the fastest way that it offers for a case."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from undivided.cli.bench import patterns
from undivided.cli.bench.cases import Case, Inputs
from undivided.cli.bench.score_functions import FUNCTIONS
from undivided.cli.bench.steps import Contender, Scope, Step, UnavailableError, is_hopper, packing, step_of

FA3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")  # the full package, then the forward-only wheel
_FLEX_BLOCK = 128


def sdpa(case: Case, inputs: Inputs, kernel: SDPBackend | None = None) -> Step:
    """PyTorch's attention, on one of its kernels or on its own choice."""
    bias, grouped = inputs.bias, case.kv_heads != case.heads
    options: dict[str, Any] = {"dropout_p": case.dropout, "is_causal": case.causal, "enable_gqa": grouped}
    # Given booleans, PyTorch would convert them in every call.
    hiding = None if inputs.mask is None else torch.where(inputs.mask, 0.0, -torch.inf).to(inputs.q.dtype)
    attend: Any = partial(F.scaled_dot_product_attention, attn_mask=bias if hiding is None else hiding, **options)
    if bias is not None and hiding is not None:
        attend = partial(_with_sum, attend, bias, hiding)
    scope: Scope = contextlib.nullcontext if kernel is None else partial(sdpa_kernel, kernel)
    with scope():
        return replace(step_of(case, inputs, attend, "bhsd"), scope=scope)


def _with_sum(attend: Any, bias: Tensor, hiding: Tensor, *qkv: Tensor) -> Tensor:
    """There is one argument for both, and a model's bias is new in every call, so adding them is part of the call."""
    return attend(*qkv, attn_mask=(bias[:, None] + hiding.unflatten(0, (len(bias), -1))).flatten(0, 1))


def fa2(case: Case, inputs: Inputs) -> Step:
    """Packed sequences and windows are open only to the aten operator."""
    if lengths := _packed_lengths(case):
        sequences, axes, window = list(packing(lengths, inputs.q.device).values()), "thd", {}
    elif case.mask == "window":
        sequences, axes = [None, None, case.seq, case.seq], "bshd"
        window = {"window_size_left": patterns.window(case.seq), "window_size_right": 0}
    else:
        return sdpa(case, inputs, SDPBackend.FLASH_ATTENTION)
    causal, return_debug_mask = case.causal or bool(case.mask), False

    def attend(*qkv: Tensor) -> Tensor:
        forward = torch.ops.aten._flash_attention_forward
        return forward(*qkv, *sequences, case.dropout, causal, return_debug_mask, **window)[0]

    return step_of(case, inputs, attend, axes)


def fa3(case: Case, inputs: Inputs) -> Step:
    module = import_fa3(inputs.q.device)
    if case.bias or case.mask not in ("", "documents", "window"):
        raise UnavailableError("takes no mask and no bias")
    if module.__name__ == "fa3_fwd_interface" and (case.backward or case.dtype == "float16" or case.mask == "window"):
        raise UnavailableError("the fa3-fwd wheel has no backward, no float16 and no window")
    options: dict[str, Any] = {"causal": case.causal or bool(case.mask)}
    if case.decode:
        options["cache_seqlens"] = inputs.cache_lengths
        return step_of(case, inputs, partial(module.flash_attn_with_kvcache, **options), "bshd")
    if lengths := _packed_lengths(case):
        options |= packing(lengths, inputs.q.device)
        return step_of(case, inputs, partial(module.flash_attn_varlen_func, **options), "thd")
    if case.mask == "window":
        options["window_size"] = patterns.window(case.seq), 0
    return step_of(case, inputs, partial(module.flash_attn_func, **options), "bshd")


def import_fa3(device: torch.device) -> ModuleType:
    # On a card that it was not built for, FlashAttention 3 ends the process instead of raising.
    if not is_hopper(device):
        raise UnavailableError("needs an sm_90 GPU")
    for name in FA3_MODULES:
        if importlib.util.find_spec(name) and not _is_our_adapter(name):
            return importlib.import_module(name)
    raise UnavailableError("not installed (`pip install fa3-fwd` gives its forward)")


def fa4(case: Case, inputs: Inputs) -> Step:
    """Documents and windows go through its own arguments, and other masks through its block sparsity."""
    module = _import_fa4()
    if case.bias or case.option or case.decode:
        raise UnavailableError("is not called with a bias, an option or a cache")
    function, axes = module.flash_attn_func, "bshd"
    options: dict[str, Any] = {"causal": case.causal or case.mask in ("documents", "window")}
    if lengths := _packed_lengths(case):
        function, axes = module.flash_attn_varlen_func, "thd"
        options |= packing(lengths, inputs.q.device)
    elif case.mask == "window":
        options["window_size"] = patterns.window(case.seq), 0
    elif case.mask:
        from undivided.cli.bench import cute_masks

        options |= cute_masks.keywords(case.mask, case.seq, inputs.q.device)
    return step_of(case, inputs, lambda *qkv: function(*qkv, **options)[0], axes)


def _import_fa4() -> ModuleType:
    if importlib.util.find_spec("flash_attn"):
        if _is_our_adapter("flash_attn"):
            raise UnavailableError("flash_attn is Undivided's adapter in this process; do not use `undivided run`")
        if importlib.util.find_spec("flash_attn.cute"):
            return importlib.import_module("flash_attn.cute")
    raise UnavailableError("not installed (`pip install --pre flash-attn-4`)")


def _is_our_adapter(name: str) -> bool:
    """After `undivided.compat.install()` a peer's name imports a module of ours, which keeps its own name."""
    return importlib.import_module(name).__name__.startswith("undivided.")


def _packed_lengths(case: Case) -> tuple[int, ...]:
    """A varlen kernel takes the documents of all batch entries as so many causal sequences."""
    if case.mask != "documents":
        return case.lengths
    return tuple(patterns.document_ids(case.seq, torch.device("cpu")).bincount().tolist()) * case.batch


def flex(case: Case, inputs: Inputs, tuned: bool = False) -> Step:
    """FlexAttention, compiled for this case alone."""
    torch.compiler.reset()  # after a few cases Dynamo would give up, and run the slow eager version
    torch._functorch.config.donated_buffer = False  # with it, a backward pass can run only once
    options: dict[str, Any] = {"enable_gqa": case.kv_heads != case.heads}
    if case.mask or case.causal:
        device, masks = inputs.q.device, 1 if inputs.mask is None else len(inputs.mask)
        visible = patterns.predicate(case.mask or "triangle", case.batch, case.seq, device)
        size = patterns.BLOCK_SIZES.get(case.mask, _FLEX_BLOCK)
        if size < _FLEX_BLOCK and case.backward:
            raise UnavailableError(f"has no backward for blocks of {size}")
        options["block_mask"] = create_block_mask(visible, masks, None, case.seq, case.seq, device, BLOCK_SIZE=size)
        if size < _FLEX_BLOCK:  # its tiles must divide the blocks
            options["kernel_options"] = {"BLOCK_M": size, "BLOCK_N": size}
    if case.score:
        options["score_mod"] = _score_mod(case.score, *inputs.score_tensors)
    if (bias := inputs.bias) is not None:
        entries, shared = case.batch // case.groups, case.groups == 1
        options["score_mod"] = lambda score, b, h, i, j: score + bias[0 if shared else b // entries, h, i, j]
    compiled = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs" if tuned else None)
    return step_of(case, inputs, partial(compiled, **options), "bhsd")


def _score_mod(name: str, *tensors: Tensor) -> Callable[..., Tensor]:
    function = FUNCTIONS[name]
    if name == "gate":
        tensors = tensors[0], tensors[0].clone()
    return lambda score, b, h, i, j: function(score, b, h, i, j, *tensors)


PEERS: dict[str, Contender] = {
    "cudnn": partial(sdpa, kernel=SDPBackend.CUDNN_ATTENTION),
    "fa4": fa4,
    "fa3": fa3,
    "fa2": fa2,
    "efficient": partial(sdpa, kernel=SDPBackend.EFFICIENT_ATTENTION),
    "flex": flex,
    "pytorch": sdpa,
}
