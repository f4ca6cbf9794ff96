"""Calls over a whole sequence, and the same calls from its shards."""

from typing import NamedTuple

import torch

import undivided as ud
from undivided import masks
from undivided.distributed import attention, shard, unshard

# For each name, the options for a length, a number of heads and a device. A batch has 2 rows.
OPTIONS = {
    "full": lambda *_: {},
    "causal": lambda *_: {"causal": True},
    "short_window": lambda *_: {"causal": "top_left", "window": (3, None)},
    "long_window": lambda seq, *_: {"causal": True, "window": (seq * 3 // 5, 0)},
    "both_sides": lambda seq, *_: {"window": (seq // 3, seq // 7)},
    "only_later": lambda *_: {"window": (0, None)},
    "softcap": lambda *_: {"causal": True, "softcap": 1.5, "scale": 0.7, "deterministic": True},
    "sinks": lambda _, heads, device: {"causal": True, "sinks": torch.linspace(-3, 5, heads, device=device)},
    "documents": lambda seq, _, device: {"causal": True, "mask": _documents(seq, device)},
    "intervals": lambda seq, heads, device: {"mask": _intervals(seq, heads, device)},
    "prefix": lambda seq, _, device: {"mask": masks.prefix(torch.tensor([seq // 3, 0], device=device))},
    "bits": lambda seq, heads, device: {"mask": masks.from_dense(_coins((1, heads, seq, seq), device))},
    "blocks": lambda seq, heads, device: {
        "mask": masks.blocks(_coins((1, heads, -(-seq // 7), -(-seq // 5)), device), (7, 5))
    },
    "key_padding": lambda seq, _, device: {"causal": True, "mask": masks.from_dense(_coins((2, 1, 1, seq), device))},
    "blind_rows": lambda seq, _, device: {"mask": masks.from_dense(_coins((2, 1, seq, 1), device))},
    "nothing_visible": lambda seq, _, device: {"mask": masks.from_dense(_coins((seq, seq), device) & False)},
    "everything": lambda seq, heads, device: {
        "window": (seq // 2, 5),
        "softcap": 4.0,
        "sinks": torch.linspace(2, -1, heads, device=device),
        "mask": _documents(seq, device) & masks.from_dense(_coins((seq, seq), device)),
    },
}


def _generator():
    return torch.Generator().manual_seed(0)


def _coins(shape, device):
    return (torch.rand(shape, generator=_generator()) < 0.6).to(device)


def _documents(seq, device):
    token = torch.arange(seq, device=device)
    return masks.documents(torch.stack([token // (seq // 4 + 1), (token > seq // 3).long()]))


def _intervals(seq, heads, device):
    starts, ends = torch.randint(-3, seq + 3, (2, 2, heads, seq, 2), generator=_generator()).to(device)
    return masks.intervals(starts, ends)


class Whole(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor
    options: dict

    @staticmethod
    def of(name, seq, heads=4, kv_heads=2, dim=8, dim_v=None, dtype=torch.float64, device="cpu", **options):
        sizes = (heads, dim), (kv_heads, dim), (kv_heads, dim_v or dim), (heads, dim_v or dim)
        generator = _generator()
        tensors = (torch.randn(2, seq, *size, generator=generator).to(device, dtype) for size in sizes)
        options = OPTIONS[name](seq, heads, device) | options
        if "sinks" in options and dtype == torch.float64:
            options["sinks"] = options["sinks"].double()
        return Whole(*tensors, options)

    def alone(self, **options):
        return _results(ud.attention, self[:4], self.options | options)

    def sharded(self, group, function=attention, **options):
        """What `alone` gives, on every rank."""
        results = _results(function, [shard(x, group) for x in self[:4]], self.options | options | {"group": group})
        assert results["out"].is_contiguous()
        sinks = results.pop("dsinks", None)
        results = {name: unshard(x, group) for name, x in results.items()}
        if sinks is not None:
            results["dsinks"] = unshard(sinks.expand(1, 2, -1), group)[0].sum(0) / 2
        return results


def _results(function, tensors, options):
    *inputs, d_out = tensors
    leaves = dict(zip("qkv", inputs, strict=True)) | {name: x for name, x in options.items() if name == "sinks"}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    out = function(**options | leaves)
    if not torch.is_grad_enabled():
        return {"out": out}
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    return {"out": out.detach()} | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}


def assert_same(actual, expected):
    """For float64."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
