"""The calls that vLLM's engine made to the back end: `tests/engines` records them, and other tests replay them.

A tensor is kept as its dtype, shape, strides and offset. Only integers, slopes and factors keep their values too.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

FOLDER = Path(__file__).parents[1] / "engines" / "vllm_calls"


def describe(tensor, values=False):
    if tensor is None:
        return None
    described = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    described |= {"stride": list(tensor.stride()), "offset": tensor.storage_offset()}
    return described | {"values": tensor.tolist()} if values else described


def fields(source, *names):
    """Some attributes of vLLM's metadata, with their values."""
    found = {name: getattr(source, name) for name in names}
    return {name: describe(x, values=True) if torch.is_tensor(x) else x for name, x in found.items()}


def text_of(calls):
    return "".join(json.dumps(call, separators=(",", ":")) + "\n" for call in calls)


def read(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text("utf-8").splitlines()]


def rebuild(recorded, device, dtype):
    """Dictionaries become namespaces. A tensor without values is random, and in `dtype` unless it is FP8's bytes."""
    if isinstance(recorded, list):
        return [rebuild(part, device, dtype) for part in recorded]
    if not isinstance(recorded, dict):
        return recorded
    if "stride" not in recorded:
        return SimpleNamespace(**{name: rebuild(part, device, dtype) for name, part in recorded.items()})
    shape, stride, offset = recorded["shape"], recorded["stride"], recorded["offset"]
    size = (
        0 if 0 in shape else offset + 1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
    )
    if "values" in recorded:
        memory = torch.zeros(size, dtype=getattr(torch, recorded["dtype"]), device=device)
        return memory.as_strided(shape, stride, offset).copy_(torch.tensor(recorded["values"], dtype=memory.dtype))
    memory = torch.randn(size, device=device)
    if recorded["dtype"] in ("uint8", "float8_e4m3fn"):
        memory = (memory * 16).to(torch.float8_e4m3fn).view(getattr(torch, recorded["dtype"]))
    else:
        memory = memory.to(dtype)
    return memory.as_strided(shape, stride, offset)
