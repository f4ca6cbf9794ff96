"""Lists the kernels that calls will ask for, and compiles them without a GPU."""

import functools
import itertools
import re
import subprocess
from collections.abc import Iterator, Sequence

import torch
import triton

from undivided.backends import triton as backend
from undivided.backends.common.builds import Build, Features, Report, specs
from undivided.backends.triton import backward, compiler, forward, launch, tiles
from undivided.backends.triton.configs import Config
from undivided.backends.triton.variants import Variant, may_read_v_in_k
from undivided.core import devices
from undivided.core.spec import Spec

_EVERY_KIND = (
    Features(mask=True),
    Features(mask=True, bias=True, softcap=True, alibi=True, dropout=True),
    Features(gradients=False, fp8_cache=True, page=16),
    Features(gradients=False, tree=True, page=16),
    Features(gradients=False, tree=True, alibi=True),
)
_LATENT_KINDS = (Features(gradients=False), Features(gradients=False, fp8_cache=True, page=16))
_LATENT_SIZES = 576, 512
_NAMED = "fp8_q", "fp8", "paged", "softcap", "alibi", "dropout", "bias", "bits", "tree", "v_in_k", "tf32"


def builds(
    capability: tuple[int, int],
    dtypes: Sequence[torch.dtype],
    head_sizes: Sequence[tuple[int, int]],
    every_kind: bool,
    features: Features = Features(),  # noqa: B008  (it is immutable)
) -> Iterator[Build]:
    kinds = (features, *_EVERY_KIND) if every_kind else (features,)
    wanted = _specs(dtypes, head_sizes, kinds)
    if every_kind:
        wanted += _specs(dtypes, [_LATENT_SIZES], _LATENT_KINDS)
    with devices.imagine(devices.typical(capability)):
        taken = [spec for spec in wanted if not any(backend.refusals(spec))]
    configs = dict.fromkeys(config for spec in taken for config in _for_every_size(spec, capability))
    return (Build(_name(config), functools.partial(precompile, config)) for config in configs)


def precompile(config: Config) -> Report:
    compiled = compiler.build(config)
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", compiled.metadata_group[f"{config.function}.cubin"]]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    # The kernels have no arrays, so their stack holds nothing but spills.
    return Report(int(usage["REG"]), compiled.metadata.shared, int(usage["STACK"]), (*launch.faults(config, compiled),))


def _specs(
    dtypes: Sequence[torch.dtype], head_sizes: Sequence[tuple[int, int]], kinds: Sequence[Features]
) -> list[Spec]:
    requests = itertools.product(dtypes, head_sizes, kinds)
    return [spec for dtype, sizes, kind in requests for spec in specs(dtype, *sizes, kind)]


def _for_every_size(spec: Spec, capability: tuple[int, int]) -> Iterator[Config]:
    variant, needs_grad = Variant.of(spec, capability), spec.options.needs_grad
    # Each variant, and the classes of rows that may get it.
    variants: dict[Variant, Sequence[int]] = {variant: tiles.ROW_CLASSES}
    if may_read_v_in_k(spec):
        variants[variant._replace(v_in_k=True)] = tiles.ROW_CLASSES
    if variant.bf16x6:
        variants[variant._replace(tf32=True)] = tiles.ROW_CLASSES[1:]
    for each, row_classes in variants.items():
        for rows in row_classes:
            config = tiles.forward(each, forward.row_class(spec, rows))
            yield from forward.kernels(spec, config, is_split=not needs_grad)
        if needs_grad:
            for bias_axes in ("", "qk") if spec.biased else ("",):
                yield from backward.kernels(spec, each, bias_axes)


def _name(config: Config) -> str:
    variant, words = config.variant, [config.function]
    if variant.dim:
        words += [str(variant.dtype).removeprefix("torch."), f"d{variant.dim}", f"v{variant.dim_v}"]
    words.append("{}x{}".format(*config.tiles))
    words += [x for x in _NAMED if getattr(variant, x)]
    if config.by_keys:
        words += ["by_keys"] + ["dk"] * (config.dx and variant.dim > 0) + ["dv"] * config.dv
    return "_".join(words + ["dbias"] * config.bias_pairs + ["all_partial"] * config.all_partial)
