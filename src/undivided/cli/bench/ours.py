"""Undivided as a contender, in each of the ways that a suite calls it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.cli.bench import patterns
from undivided.cli.bench.cases import Case, Inputs, draw, paginate, without_option
from undivided.cli.bench.score_functions import FUNCTIONS, RELATIVE
from undivided.cli.bench.steps import Step, is_hopper, packing, step_of, views

# A way to tell Undivided about a case's mask, given as a boolean tensor: the keywords for the call.
Form = Callable[[Tensor], dict[str, Any]]


def prepared(mask: Tensor) -> dict[str, Any]:
    return {"mask": ud.masks.from_dense(mask)}


def raw(mask: Tensor) -> dict[str, Any]:
    return {"mask": mask}


def causal_flag(_: Tensor) -> dict[str, Any]:
    return {"causal": True}


def window_option(mask: Tensor) -> dict[str, Any]:
    return {"window": (patterns.window(mask.shape[-1]), 0)}


def causal_intervals(mask: Tensor) -> dict[str, Any]:
    keys = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device).view(1, 1, -1, 1)
    return {"mask": ud.masks.intervals(torch.zeros_like(keys), keys)}


def key_lengths(mask: Tensor) -> dict[str, Any]:
    return {"kv_lengths": mask.sum(-1, dtype=torch.int32).flatten()}


def attention(case: Case, inputs: Inputs, form: Form = prepared, **options: Any) -> Step:
    inputs, keywords, axes = _arguments(case, inputs, form)
    function: Any = ud.attention_with_cache if case.decode else ud.attention_varlen if case.lengths else ud.attention
    step = step_of(case, inputs, partial(function, **keywords, **options), axes)
    if case.option == "return_max":  # the call's one result is a pair
        return replace(step, restore=lambda results: [*step.restore([results[0][0]]), results[0][1]])
    return step


def blocks(case: Case, inputs: Inputs) -> Step:
    size = patterns.BLOCK_SIZES[case.mask]
    mask = ud.masks.blocks(patterns.selection(case.seq, size, inputs.q.device), size)
    return attention(case, inputs, lambda _: {"mask": mask})


def from_scratch(case: Case, inputs: Inputs) -> Step:
    """Nothing is prepared: each run traces the score function, and a backward's run includes its forward."""
    return Step(lambda: attention(case, inputs).results(), list)


def built_in(case: Case, inputs: Inputs) -> Step:
    """The option that computes what the case's score function does, and has its name."""
    slopes = inputs.score_tensors[0] if case.score == "alibi" else None
    return attention(replace(case, score="", option=case.score), inputs._replace(slopes=slopes, score_tensors=()))


def plain(case: Case, inputs: Inputs) -> Step:
    return _baseline(*without_option(case, inputs))


def variant(case: Case, inputs: Inputs, change: Callable[[Case], Case]) -> Step:
    """A related case, on tensors of its own. Its rate is reckoned from the row's work, so it must have as much."""
    other = replace(change(case), backend=case.backend)
    return _baseline(other, draw(other, inputs.q.device))


def contiguous(case: Case, inputs: Inputs) -> Step:
    return attention(replace(case, layout="bshd", page=0), inputs.map(Tensor.contiguous))


def dense(case: Case, inputs: Inputs) -> Step:
    """Packed sequences sorted into one dense batch for each length."""
    rows = torch.arange(case.seq, device=inputs.q.device).split(list(case.lengths))
    batches = [torch.stack([row for row in rows if len(row) == length]) for length in sorted(set(case.lengths))]
    packed_order = torch.cat([batch.flatten() for batch in batches]).argsort()

    def prepare(batch: Tensor) -> Step:
        equal = replace(case, batch=batch.shape[0], seq=batch.shape[1], lengths=())
        return attention(equal, inputs.map(lambda tensor: tensor[0, batch]))

    def restore(results: Sequence[Tensor]) -> list[Tensor]:
        each = len(results) // len(batches)
        return [torch.cat([part.flatten(0, 1) for part in results[i::each]])[None, packed_order] for i in range(each)]

    steps = [prepare(batch) for batch in batches]
    return Step(lambda: [result for step in steps for result in step.run()], restore)


def backend(case: Case, device: torch.device) -> str:
    """The name of the back end that `attention` runs."""
    if forced := forced_backend(case.backend, device, case.dtype):
        return forced
    inputs, keywords, axes = _arguments(case, draw(case, device), raw)
    there, _ = views(case, axes)
    q, k, v = (there(tensor).requires_grad_(case.backward) for tensor in inputs[:3])
    return str(ud.explain(q, k, v, **keywords).backend)


def forced_backend(chosen: str, device: torch.device, dtype: str = "") -> str | None:
    """Where our kernels can run they must, or a borrowed kernel would be timed under our name."""
    ours = "triton" if dtype == "float32" else "hopper"
    return chosen or (ours if is_hopper(device) else None)


def _baseline(case: Case, inputs: Inputs) -> Step:
    return replace(attention(case, inputs), instead=(case, inputs))


def _score(name: str, *tensors: Tensor) -> ud.scores.Score:
    if name == RELATIVE:
        return ud.scores.relative(tensors[0], zero=tensors[0].shape[1] // 2)
    return ud.scores.function(FUNCTIONS[name])(*tensors)


def _arguments(case: Case, inputs: Inputs, form: Form) -> tuple[Inputs, dict[str, Any], str]:
    """The call's tensors, its keywords, and the axes of its q, k and v."""
    keywords: dict[str, Any] = {
        "causal": case.causal,
        "softcap": case.softcap,
        "dropout": case.dropout,
        "alibi_slopes": inputs.slopes,
        "sinks": inputs.sinks,
        "backend": forced_backend(case.backend, inputs.q.device, case.dtype),
    }
    if case.score:
        keywords["score"] = _score(case.score, *inputs.score_tensors)
    if case.option == "return_max":
        keywords["return_max"] = True
    if inputs.descale is not None:
        keywords["descale"] = None, inputs.descale, inputs.descale
    if case.page:
        inputs, keywords["block_table"] = paginate(case, inputs)
    if case.decode:
        return inputs, keywords | {"cache_lengths": inputs.cache_lengths}, "bshd"
    if case.lengths:
        return inputs, keywords | packing(case.lengths, inputs.q.device), "thd"
    mask, bias = inputs.mask, inputs.bias
    if mask is not None and bias is not None and case.groups > 1:
        # AlphaFold passes its key mask as a tensor, so planning it is timed.
        return inputs, keywords | {"mask": mask.unflatten(0, (case.groups, -1)), "bias": bias[:, None]}, "gbshd"
    axes = "bhsd" if case.layout == "bhsd" else "bshd"
    return inputs, keywords | {"layout": axes, "bias": bias} | ({} if mask is None else form(mask)), axes
