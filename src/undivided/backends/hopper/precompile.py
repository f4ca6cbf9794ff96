"""Lists the kernels that calls will ask for, and compiles them without a GPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from undivided.backends import hopper
from undivided.backends.common.builds import Build, Features, Report, specs
from undivided.backends.hopper import (
    appends,
    backward_tiles,
    forward,
    forward_tiles,
    mask_plans,
    merges,
    rotated_appends,
    shared_memory,
    variants,
)
from undivided.backends.hopper.configs import Config
from undivided.backends.hopper.reports import report
from undivided.backends.hopper.short import tiles as short_tiles
from undivided.backends.hopper.short.configs import Short
from undivided.backends.hopper.size_classes import of_lists, size_class
from undivided.backends.hopper.source import source
from undivided.backends.hopper.topk import lists
from undivided.backends.hopper.topk import tiles as topk_tiles
from undivided.backends.hopper.topk.configs import TopkBackward
from undivided.core import devices
from undivided.core.fp8 import FP8
from undivided.core.problem import Options, Sizes
from undivided.core.spec import Spec
from undivided.jit import cache, compiler

# Some lie on each side of every threshold in `size_classes`.
_LENGTHS = 1, 2, 4, 8, 16, 32, 64, 128, 192, 512, 1024, 2**16
_SEQUENCES = 1, 2**16
_MANY_SMS = 2**16

_HEAD_SIZES = [(dim, dim) for dim in (8, 64, 80, 96, 128, 160, 192, 256)] + [
    (192, 128),
    (96, 192),
    (64, 256),
    (256, 64),
]
# A kind of call has fields of `Spec` and of `Options`, and True for each tensor of `Problem` that it gives.
_SCORE_OPTIONS = {"softcap": 30.0, "alibi_slopes": True, "sinks": True, "dropout": 0.1}
TRAINING: list[dict[str, Any]] = [
    {"dtype": torch.float16, "kv_dtype": torch.float16, "right": 0},
    {"cu_seqlens_q": True},
    {"deterministic": True},
    {"scale": -1.0},
    {"mask": True},
    {"bias_dtype": torch.bfloat16},
    {"bias_dtype": torch.float32},
    *({name: value} for name, value in _SCORE_OPTIONS.items()),
    {"mask": True, "bias_dtype": torch.bfloat16},
    {"cu_seqlens_q": True, **_SCORE_OPTIONS},
    {"mask": True, "bias_dtype": torch.float32, **_SCORE_OPTIONS},
]
SHORT: list[dict[str, Any]] = [
    {"cu_seqlens_q": True},
    {"bias_dtype": torch.bfloat16},
    {"mask_bits": True, "dropout": 0.1},
]
BLOCK_MASKS: list[dict[str, Any]] = [
    {"mask_bits": True, "mask_query_block": queries, "mask_key_block": keys, "deterministic": keys == 24}
    for queries, keys in ((64, 64), (128, 64), (128, 128), (40, 24))
]
SERVING: list[dict[str, Any]] = [
    {},
    {"queries": 300, "group": 7, "page": 16, "cu_seqlens_q": True, **_SCORE_OPTIONS, "dropout": 0.0},
    {"kv_dtype": FP8, "page": 1},
    {"kv_dtype": FP8, "page": 24, "mask": True, "bias_dtype": torch.float32},
    {"queries": 300, "dtype": FP8, "kv_dtype": FP8, "page": 16, "cu_seqlens_q": True},
    {"queries": 32, "page": 1, "cu_seqlens_q": True, "tree_mask": True, "left": 4096},
]


def builds(
    capability: tuple[int, int],
    dtypes: Sequence[torch.dtype],
    head_sizes: Sequence[tuple[int, int]],
    every_kind: bool,
    features: Features = Features(),  # noqa: B008  (it is immutable)
) -> Iterator[Build]:
    if not devices.typical(capability).is_hopper:
        return
    found = [*every_config()] if every_kind else []
    for dtype, sizes in itertools.product(dtypes, head_sizes):
        for spec in specs(dtype, *sizes, features):
            found += _for_every_size(spec, features.group, features.page)
    for config in dict.fromkeys(found):
        yield Build(source(config).name.removeprefix("undivided_"), functools.partial(precompile, config))


def precompile(config: Config) -> Report:
    code = source(config)
    cubin, log = compiler.build_verbosely(code)
    cache.store(code, cubin)
    return report(log, shared_memory.size(config), harmless_local_bytes(config))


def harmless_local_bytes(config: Config) -> int:
    """Under a cap on their registers, ptxas may park a few addresses of these kernels outside the steps."""
    return 64 if isinstance(config, (Short, TopkBackward)) else 0


def every_config() -> Iterator[Config]:
    """Every kind of kernel, some of them twice."""
    for sizes in _HEAD_SIZES:
        yield from training_configs(*sizes)
    for dim, fields in itertools.product((64, 128), TRAINING):
        yield from training_configs(dim, dim, **fields)
    for dim, fields in itertools.product((64, 128), ({"mask": True}, TRAINING[-2])):
        yield from backward_tiles.apart(_spec(dim, dim, fields))
    for fields in ({"cu_seqlens_q": True}, TRAINING[-1]):
        yield from training_configs(256, 256, **fields)
    for dim, fields in ((320, {}), (512, {}), (512, {"cu_seqlens_q": True}), (512, TRAINING[-1])):
        yield from training_configs(dim, dim, **fields)
    for dim, fields in [*((dim, {}) for dim in range(16, 129, 16)), *itertools.product((32, 64, 128), SHORT)]:
        yield from short_configs(dim, dim, **fields)
    yield from short_configs(64, 64, **TRAINING[-1])  # at head size 128, its backward spills
    for dim, fields in itertools.product((64, 128, 256), SERVING):
        yield from serving_configs(dim, dim, **fields)
    for dim, dim_v in ((48, 48), (128, 128), (192, 128), (256, 256)):
        yield from serving_configs(dim, dim_v, queries=8192, dtype=FP8, kv_dtype=FP8, sinks=dim == 48)
    for (shares, page), dtype in itertools.product(((True, 64), (True, 1), (False, 0)), (torch.bfloat16, FP8)):
        yield from serving_configs(576, 512, group=16, page=page, v_in_k=shares, kv_dtype=dtype)
    for dim, fields in itertools.product((64, 128), BLOCK_MASKS):
        yield from training_configs(dim, dim, **fields)
    yield from serving_configs(128, 128, page=16, **BLOCK_MASKS[0])
    for fields, length in itertools.product(({"mask": True}, BLOCK_MASKS[0], BLOCK_MASKS[-1]), (1, 2**16)):
        masked = _spec(64, 64, fields)
        yield from mask_plans.kernels(masked, _sizes(masked, length, length))
    yield from _topk_configs()
    for dtype in variants.DTYPE_NAMES:
        for module, cache_dtype in itertools.product((appends, rotated_appends), (dtype, FP8)):
            yield module.kernel(dtype, cache_dtype)
    yield from map(merges.kernel, merges.DTYPE_NAMES)


def _topk_configs() -> Iterator[Config]:
    latent, ordinary = _spec(576, 512, {"indices": True}), _spec(128, 128, {"indices": True, "softcap": 30.0})
    for spec, group, piece, queries in ((latent, 64, 1, 4096), (ordinary, 16, 64, 1), (ordinary, 4, 1, 4096)):
        sizes, v_in_k = _sizes(spec, queries, 8192, 1, group), spec is latent
        yield forward_tiles.choose(spec, of_lists(spec, sizes, _MANY_SMS // 512, v_in_k, piece, 2048))
        yield topk_tiles.backward(spec, group, piece, v_in_k, v_in_k)
    yield lists.kernel(latent, 2048)
    yield lists.kernel(_spec(64, 64, {"cu_seqlens_q": True, "block_table": True}), 16)


def training_configs(dim: int, dim_v: int, **fields: Any) -> Iterator[Config]:
    spec = _spec(dim, dim_v, fields)
    for lengths in ((256, 256), (512, 512), (8192, 8192), (8192, 77)):
        yield from _forward(spec, _sizes(spec, *lengths))
    yield from backward_tiles.kernels(spec, bias_grad=False)
    if spec.biased:
        yield backward_tiles.bias_gradient(spec, variants.bias_bits(spec))


def short_configs(dim: int, dim_v: int, **fields: Any) -> list[Config]:
    return _short(_spec(dim, dim_v, fields | {"needs_grad": True}))


def _short(spec: Spec) -> list[Config]:
    found: list[Config] = [short_tiles.forward(spec)]
    if spec.options.needs_grad:
        found.append(short_tiles.backward(spec, False, False))
    if spec.options.needs_grad and spec.biased:
        found += [short_tiles.backward(spec, True, False), *short_tiles.backward(spec, True, True).kernels]
    return found


def serving_configs(
    dim: int, dim_v: int, queries: int = 1, group: int = 4, page: int = 0, v_in_k: bool = False, **fields: Any
) -> Iterator[Config]:
    spec = _spec(dim, dim_v, fields | {"block_table": page > 0})
    return iter(_forward(spec, _sizes(spec, queries, 8192, 8, group, page), v_in_k))


def _for_every_size(spec: Spec, group: int, page: int) -> Iterator[Config]:
    """The kernels of every plan of a spec, of the appends to its cache, and of merging its results."""
    if any(hopper.kernel_refusals(spec)):
        return
    every_size = [_sizes(spec, *given, group, page) for given in itertools.product(_LENGTHS, _LENGTHS, _SEQUENCES)]
    shares_keys, bounds = {False, forward_tiles.may_read_v_in_k(spec)}, _LENGTHS if spec.packed else (None,)
    calls = itertools.product(every_size, (group, _MANY_SMS), shares_keys, bounds, {False, spec.masked})
    for of_sizes in dict.fromkeys(size_class(spec, *call) for call in calls):
        yield from forward.kernels(forward_tiles.choose(spec, of_sizes))
    if short_tiles.serves(spec):
        yield from _short(spec)
        if "mask" in spec.given:  # a `Mask` has other kernels than a tensor
            yield from _short(replace(spec, given=spec.given - {"mask"} | {"mask_bits"}))
    for sizes in (every_size[0], every_size[-1]):
        yield from mask_plans.kernels(spec, sizes)
    if spec.options.needs_grad:
        for has_few_keys in (False, True):
            yield from backward_tiles.kernels(spec, spec.biased, has_few_keys)
    yield from (module.kernel(spec.out_dtype, spec.kv_dtype) for module in (appends, rotated_appends))
    yield from map(merges.kernel, (spec.out_dtype, torch.float32))


def _spec(dim: int, dim_v: int, fields: dict[str, Any]) -> Spec:
    fields = {"dtype": torch.bfloat16, "kv_dtype": torch.bfloat16, "bias_dtype": None, "scale": 0.1, **fields}
    options = Options(**{name: fields.pop(name) for name in Options._fields if name in fields})
    own = {name: fields.pop(name) for name in ("dtype", "kv_dtype", "bias_dtype")}
    own["score_tensors"] = fields.pop("score_tensors", ())
    given = frozenset(name for name, used in fields.items() if used)
    return Spec(device=torch.device("meta"), dim=dim, dim_v=dim_v, options=options, given=given, **own)


def _sizes(spec: Spec, seq_q: int, seq_k: int, sequences: int = 1, group: int = 1, page: int = 0) -> Sizes:
    """With one KV head. For packed sequences, the lengths are those that `size_class` takes for typical."""
    if spec.packed:
        typical = max(sequences, 2) // 2
        seq_q, seq_k = seq_q * typical, seq_k if page else seq_k * typical
    batch = 1 if spec.packed else sequences
    return Sizes(batch, seq_q, group, batch, page or seq_k, 1, sequences, seq_k)


def _forward(spec: Spec, sizes: Sizes, v_in_k: bool = False) -> list[Config]:
    """On a card with an SM for each head."""
    return forward.kernels(forward_tiles.choose(spec, size_class(spec, sizes, sizes.heads, v_in_k)))
