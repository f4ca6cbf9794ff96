"""Compiles and loads the kernel of a config, and binds it to its argument."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from undivided import jit
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import shared_memory
from undivided.backends.hopper.configs import Config, MainLoop
from undivided.backends.hopper.reports import report
from undivided.backends.hopper.source import source
from undivided.core import devices
from undivided.jit import cache, driver, structs

_Config = TypeVar("_Config", bound=Config)
_HARMLESS_SPILL_BYTES = 32
_SERIALISED_BYTES = 1024  # of spills, that cost about as much as serialised products
_LIKELY_CHOICES = 2
_HEAD_START_SECONDS = 0.05  # enough to reach NVRTC's front end, and less than a main loop spends in it
_READ_SECONDS = 0.2  # by then a kernel has come from disk, or the first few are in NVRTC and need no GIL

_compilers = ThreadPoolExecutor(8, "undivided-compile")  # NVRTC runs without the GIL
_started: dict[Config, Future[bytes]] = {}


def is_possible(device: torch.device) -> bool:
    """For the kernels that no dispatch has chosen."""
    gpu = None if device.type == "meta" else devices.describe(device)
    return gpu is not None and gpu.is_hopper and not jit.obstacle()


def compile_soon(configs: Iterable[Config]) -> None:
    """Side by side and in the background, so that a call waits for its slowest kernel and not for their sum.

    NVRTC's front end takes one kernel at a time, a main loop for about 0.2 s. They reach it in the order given.
    """
    previous = None
    for config in configs:
        if config not in _started:
            if previous is None:
                source(config)  # a process's first reads the kernels' files, which may outlast a head start
            with contextlib.suppress(RuntimeError):  # once the main thread has ended, each compiles when it is needed
                turn = _Turn(previous)
                _started[config] = _compilers.submit(turn.compile, config)
                previous = turn


class _Turn:
    """Gives the previous compile a head start. One that finds its kernel on disk needs none."""

    def __init__(self, previous: "_Turn | None") -> None:
        self._previous, self._begun, self._ended = previous, threading.Event(), threading.Event()

    def compile(self, config: Config) -> bytes:
        if previous := self._previous:
            previous._begun.wait()
            previous._ended.wait(_HEAD_START_SECONDS)
        self._begun.set()
        try:
            return _cubin(config)
        finally:
            self._ended.set()


def leaves_time(config: Config) -> bool:
    """Waits a moment for a kernel of `compile_soon`. True if it is not ready then, so other work would cost nothing."""
    started = _started.get(config)
    return started is not None and not wait([started], _READ_SECONDS).done


def likely(choices: Sequence[Sequence[_Config]]) -> list[_Config]:
    """Those that are worth compiling before `first_with_room` asks for them."""
    return [config for choice in choices[:_LIKELY_CHOICES] for config in choice]


def first_with_room(choices: Sequence[Sequence[_Config]]) -> Sequence[_Config]:
    """The first whose registers do, or else the one that spills least. For a score function only ptxas can tell."""
    if len(choices) == 1:
        return choices[0]
    compile_soon(likely(choices))
    for choice in choices:
        compile_soon(choice)
        if max(map(_spilled, choice)) <= _HARMLESS_SPILL_BYTES:
            return choice
    return min(choices, key=lambda choice: max(map(_spilled, choice)))


def bound(config: Config, machine: Machine, argument: object) -> driver.Launch:
    """The caller keeps the argument alive."""
    kernel = _kernel(config, machine.index)
    return driver.Launch(kernel, structs.address(argument), may_start_early=machine.may_start_early)


def _cubin(config: Config) -> bytes:
    has_score = isinstance(config, MainLoop) and config.score is not None
    return cache.cubin_and_log(source(config))[0] if has_score else cache.cubin(source(config))


@functools.cache
def _spilled(config: Config) -> int:
    if started := _started.get(config):
        started.exception()  # waits
    found = report(cache.cubin_and_log(source(config))[1], 0)
    return found.spill_bytes + _SERIALISED_BYTES * bool(found.faults)


@functools.cache
def _kernel(config: Config, device: int) -> driver.Kernel:
    started = _started.get(config)
    cubin = _cubin(config) if started is None or started.exception() else started.result()
    shared_bytes = shared_memory.size(config)
    return driver.Kernel(cubin, source(config).name, device, config.threads, shared_bytes, starts_early=True)
