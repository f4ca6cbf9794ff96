"""Loads a config's kernel on a device, and launches it on PyTorch's current stream."""

import functools
import itertools
import struct
from collections import defaultdict
from typing import TYPE_CHECKING

import torch

from undivided.backends.hopper.arguments import address
from undivided.backends.hopper.configs import Config
from undivided.backends.hopper.source import STREAM_SLOTS, source

if TYPE_CHECKING:
    from undivided.jit.driver import Kernel

_PER_THREAD_STREAM = 2  # one handle for many streams
_COUNTER = struct.Struct("Pi")
_PADDING = bytes(63)  # the driver reads the argument up to the next multiple of its alignment

_stream_slots: defaultdict[int, int] = defaultdict(itertools.count().__next__)


@functools.cache
def _kernel(config: Config, device: int) -> "Kernel":
    from undivided.jit import cache, driver

    code = source(config)
    return driver.Kernel(cache.cubin(code), code.name, device, config.threads, config.shared_bytes)


def launch(config: Config, device: int, blocks: int, *fields: bytes) -> None:
    stream = torch._C._cuda_getCurrentRawStream(device)
    _kernel(config, device).launch(blocks, stream, b"".join((*fields, _PADDING)))


def launch_persistent(config: Config, device: int, blocks: int, *fields: bytes) -> None:
    """For a kernel whose argument ends in a `Schedule`, to which this adds the ticket counter.

    Kernels on one stream run in turn, and so share a counter. A captured launch may be replayed on any stream, and
    gets its own.
    """
    stream = torch._C._cuda_getCurrentRawStream(device)
    kernel = _kernel(config, device)
    slot = _stream_slots[stream]
    counter = None
    if slot >= STREAM_SLOTS or stream == _PER_THREAD_STREAM or kernel.is_captured(stream):
        counter = torch.zeros((), dtype=torch.int32, device=device)
    kernel.launch(blocks, stream, b"".join((*fields, _COUNTER.pack(address(counter), slot), _PADDING)))
