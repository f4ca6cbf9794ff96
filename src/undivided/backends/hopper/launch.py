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
    from undivided.jit.driver import Kernel, Launch

_PER_THREAD_STREAM = 2  # one handle for many streams
_COUNTER = struct.Struct("Pi")

_stream_slots: defaultdict[int, int] = defaultdict(itertools.count(1).__next__, {0: 0})


@functools.cache
def _kernel(config: Config, device: int) -> "Kernel":
    from undivided.jit import cache, driver

    code = source(config)
    return driver.Kernel(cache.cubin(code), code.name, device, config.threads, config.shared_bytes)


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_repeatable(stream: int) -> bool:
    """Whether launches on the stream run in turn, and can share a ticket counter. The default stream's always do."""
    if stream == 0:
        return True
    from undivided.jit import driver

    return _stream_slots[stream] < STREAM_SLOTS and stream != _PER_THREAD_STREAM and not driver.is_capturing(stream)


def prepare(config: Config, device: int, blocks: int, *fields: bytes, holding: object = None) -> "Launch":
    return _kernel(config, device).prepare(blocks, current_stream(device), b"".join(fields), holding)


def launch(config: Config, device: int, blocks: int, *fields: bytes) -> None:
    prepare(config, device, blocks, *fields).run()


def persistent(config: Config, device: int, blocks: int, *fields: bytes, holding: object = None) -> "Launch":
    """For a kernel whose argument ends in a `Schedule`, to which this adds the ticket counter.

    A captured launch may be replayed on any stream, and so gets a counter of its own.
    """
    stream = current_stream(device)
    counter = None if is_repeatable(stream) else torch.zeros((), dtype=torch.int32, device=device)
    schedule = _COUNTER.pack(address(counter), _stream_slots[stream])
    return prepare(config, device, blocks, *fields, schedule, holding=(counter, holding))
