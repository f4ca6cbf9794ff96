"""What the back ends know about a GPU.

They call it as `devices.describe(...)`, so that a test can replace that one function and describe a card that is not
there.
"""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    cudnn: tuple[int, int, int] | None = None
    flash: bool = True  # PyTorch has its FlashAttention kernels, which the builds for Windows leave out
    rocm: bool = False  # PyTorch calls AMD's cards "cuda" too, and gives them capabilities that mean something else


@functools.cache
def describe(device: torch.device) -> Gpu | None:
    """The GPU that a tensor's device names, or None for any other kind of device."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    rocm = torch.version.hip is not None
    return Gpu(
        name=properties.name,
        capability=(properties.major, properties.minor),
        multiprocessors=properties.multi_processor_count,
        cudnn=None if rocm else _cudnn_version(),
        flash=torch.backends.cuda.is_flash_attention_available(),
        rocm=rocm,
    )


def _cudnn_version() -> tuple[int, int, int] | None:
    try:
        number = torch.backends.cudnn.version()
    except RuntimeError:  # the library that was found is not the one PyTorch was built for
        return None
    if number is None:
        return None
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, rest // 100, rest % 100
