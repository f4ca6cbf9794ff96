"""Compiles and loads the kernel of a config, and binds it to its argument."""

import contextlib
import functools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from undivided import jit
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import shared_memory
from undivided.backends.hopper.configs import Config
from undivided.backends.hopper.source import source
from undivided.core import devices
from undivided.jit import cache, driver, structs

_compilers = ThreadPoolExecutor(8, "undivided-compile")  # NVRTC runs without the GIL
_started: dict[Config, Future[bytes]] = {}


def is_possible(device: torch.device) -> bool:
    """For the kernels that no dispatch has chosen."""
    gpu = None if device.type == "meta" else devices.describe(device)
    return gpu is not None and gpu.is_hopper and not jit.obstacle()


def compile_soon(configs: Iterable[Config]) -> None:
    """Side by side and in the background, so that a call waits for its slowest kernel and not for their sum."""
    for config in configs:
        if config not in _started:
            with contextlib.suppress(RuntimeError):  # once the main thread has ended, each compiles when it is needed
                _started[config] = _compilers.submit(_cubin, config)


def bound(config: Config, machine: Machine, argument: object) -> driver.Launch:
    """The caller keeps the argument alive."""
    return driver.Launch(_kernel(config, machine.index), structs.address(argument))


def _cubin(config: Config) -> bytes:
    return cache.cubin(source(config))


@functools.cache
def _kernel(config: Config, device: int) -> driver.Kernel:
    started = _started.get(config)
    cubin = _cubin(config) if started is None or started.exception() else started.result()
    shared_bytes = shared_memory.size(config)
    return driver.Kernel(cubin, source(config).name, device, config.threads, shared_bytes, starts_early=True)
