"""What is timed. A contender prepares everything it can in advance and hands back the bare call, as a `Step`."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import undivided as ud
from undivided import devices
from undivided.cli.bench.cases import Case, Inputs, draw

Scope = Callable[[], contextlib.AbstractContextManager[Any]]
FA3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")  # the full package, then the forward-only wheel


@dataclass(frozen=True)
class Step:
    run: Callable[[], Sequence[Tensor]]  # gives the output, or the gradients of q, k and v
    restore: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # brings those to (batch, seq, heads, dim), untimed
    scope: Scope = contextlib.nullcontext  # entered around many runs, so that its cost is not counted in one

    def results(self) -> Sequence[Tensor]:
        with self.scope():
            return self.restore(self.run())


Contender = Callable[[Case, Inputs], Step]


class UnavailableError(Exception):
    """A contender cannot run this case on this machine."""


def ours(case: Case, inputs: Inputs, **options: Any) -> Step:
    options |= {"causal": case.causal, "backend": _forced_backend(inputs.q.device)}
    if case.lengths:
        return _step(case, inputs, partial(ud.attention_varlen, **_packing(case, inputs), **options), "thd")
    axes: Literal["bshd", "bhsd"] = "bhsd" if case.layout == "bhsd" else "bshd"
    return _step(case, inputs, partial(ud.attention, layout=axes, **options), axes)


def our_backend(case: Case, device: torch.device) -> str:
    """The name of the back end that `ours` runs."""
    if forced := _forced_backend(device):
        return forced
    inputs = draw(case, device)
    there = _VIEWS["thd" if case.lengths else "bshd"][0]
    q, k, v, _ = inputs.map(lambda tensor: there(tensor).requires_grad_(case.backward))
    packing = _packing(case, inputs) if case.lengths else {}
    return str(ud.explain(q, k, v, causal=case.causal, **packing).backend)


def ours_contiguous(case: Case, inputs: Inputs) -> Step:
    return ours(replace(case, layout="bshd"), inputs.map(Tensor.contiguous))


def ours_dense(case: Case, inputs: Inputs) -> Step:
    """Packed sequences sorted into one dense batch for each length."""
    rows = torch.arange(case.seq, device=inputs.q.device).split(list(case.lengths))
    batches = [torch.stack([row for row in rows if len(row) == length]) for length in sorted(set(case.lengths))]
    packed_order = torch.cat([batch.flatten() for batch in batches]).argsort()

    def prepare(batch: Tensor) -> Step:
        dense = replace(case, batch=batch.shape[0], seq=batch.shape[1], lengths=())
        return ours(dense, inputs.map(lambda tensor: tensor[0, batch]))

    def restore(results: Sequence[Tensor]) -> list[Tensor]:
        each = len(results) // len(batches)
        return [torch.cat([part.flatten(0, 1) for part in results[i::each]])[None, packed_order] for i in range(each)]

    steps = [prepare(batch) for batch in batches]
    return Step(lambda: [result for step in steps for result in step.run()], restore)


def sdpa(case: Case, inputs: Inputs, kernel: SDPBackend | None = None) -> Step:
    """PyTorch's attention, on one of its kernels or on its own choice."""
    attend = partial(F.scaled_dot_product_attention, is_causal=case.causal, enable_gqa=case.kv_heads != case.heads)
    scope: Scope = contextlib.nullcontext if kernel is None else partial(sdpa_kernel, kernel)
    with scope():
        return replace(_step(case, inputs, attend, "bhsd"), scope=scope)


def fa2_varlen(case: Case, inputs: Inputs) -> Step:
    packing = _packing(case, inputs).values()
    dropout, return_debug_mask = 0.0, False

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, *packing, dropout, case.causal, return_debug_mask)[0]

    return _step(case, inputs, attend, "thd")


def fa3(case: Case, inputs: Inputs) -> Step:
    # On a card that it was not built for, FlashAttention 3 ends the process instead of raising.
    if not _is_hopper(inputs.q.device):
        raise UnavailableError("needs an sm_90 GPU")
    module = _import_fa3()
    if module.__name__ == "fa3_fwd_interface" and (case.backward or case.dtype == "float16"):
        raise UnavailableError("the fa3-fwd wheel has no backward and no float16")
    if case.lengths:
        attend = partial(module.flash_attn_varlen_func, **_packing(case, inputs), causal=case.causal)
        return _step(case, inputs, attend, "thd")
    return _step(case, inputs, partial(module.flash_attn_func, causal=case.causal), "bshd")


def _import_fa3() -> ModuleType:
    for name in FA3_MODULES:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    raise UnavailableError("not installed (`pip install fa3-fwd` gives its forward)")


def _is_hopper(device: torch.device) -> bool:
    gpu = devices.describe(device)
    return gpu is not None and not gpu.rocm and gpu.capability == (9, 0)


def _forced_backend(device: torch.device) -> str | None:
    """Where our kernels can run they must, or a borrowed kernel would be timed under our name."""
    return "hopper" if _is_hopper(device) else None


def _packing(case: Case, inputs: Inputs) -> dict[str, Any]:
    offsets = torch.tensor(case.boundaries, dtype=torch.int32, device=inputs.q.device)
    longest = max(case.lengths)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}


# For each order of axes that a call may want: the view that gives it, and the view that leads back.
_VIEWS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "bshd": (lambda tensor: tensor, lambda tensor: tensor),
    "bhsd": (lambda tensor: tensor.transpose(1, 2), lambda tensor: tensor.transpose(1, 2)),
    "thd": (lambda tensor: tensor[0], lambda tensor: tensor[None]),
}


def _step(case: Case, inputs: Inputs, attend: Callable[..., Any], axes: str) -> Step:
    """The forward or the backward of `attend(q, k, v)`, which takes its tensors with these axes."""
    there, back = _VIEWS[axes]
    *tensors, d_out = inputs.map(there)
    q, k, v = (tensor.detach().requires_grad_(case.backward) for tensor in tensors)

    def restore(results: Sequence[Tensor]) -> list[Tensor]:
        return [back(result) for result in results]

    if not case.backward:
        return Step(lambda: [attend(q, k, v)], restore)
    out = attend(q, k, v)
    return Step(lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True), restore)
