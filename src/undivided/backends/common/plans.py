"""What a `Plan` of `hopper` or of `triton` is made of.

A pass keeps its kernels' arguments filled in. It works in three stages: it is built for a spec, it is resized when a
call's sizes or strides differ from the last one's, and for each call it patches the addresses and launches.
"""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from undivided.core import devices, torch_internals
from undivided.core.problem import Gradients, Problem, Result
from undivided.core.spec import Spec
from undivided.jit import driver

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]  # from a shape and strides


class Machine:
    """One thread's view of a GPU. It serves a call once `follow` has said True."""

    is_gpu = True
    may_start_early = True  # a launch, while the kernel before it still runs

    def __init__(self, device: torch.device) -> None:
        gpu = devices.describe(device)
        assert gpu is not None
        self.index, self.capability, self.sms = device.index, gpu.capability, gpu.multiprocessors
        self.shared_bytes = gpu.shared_bytes
        self.empty: Allocate = torch_internals.empty_strided_cuda
        self.context, self._contexts = -1, driver.Context()
        self.stream = 0

    @functools.cached_property
    def bandwidth(self) -> int:
        return driver.memory_bandwidth(self.index)

    def follow(self) -> bool:
        """Takes over the context and the stream of PyTorch's own kernels. False if another device is current."""
        index, contexts = self.index, self._contexts
        if torch_internals.current_device() != index:
            return False
        contexts.read()
        if contexts.current.value != self.context:
            self.context = contexts.require(index)
        self.stream = torch_internals.current_stream(index)
        return True

    def floats(self, count: int) -> Tensor:
        return self.empty((count,), (1,), torch.float32)

    def clear(self, address: int, words: int) -> None:
        driver.clear(address, words, self.stream)


ForwardPass = Callable[[Problem, Tensor | None], Result]
BackwardPass = Callable[[Problem, Result, Tensor, Tensor | None], Gradients]


class KernelPlan(threading.local):
    """Every thread gets passes of its own, so none sees another's half-patched arguments."""

    new_machine: type[Machine] = Machine

    def __init__(
        self,
        spec: Spec,
        new_forward: Callable[[Spec, Machine], ForwardPass],
        new_backward: Callable[[Spec, Machine], BackwardPass],
    ) -> None:
        self._machine = self.new_machine(spec.device)
        self._spec, self._new_forward, self._new_backward = spec, new_forward, new_backward

    @functools.cached_property
    def _forward(self) -> ForwardPass:
        return self._new_forward(self._spec, self._machine)

    @functools.cached_property
    def _backward(self) -> BackwardPass:
        return self._new_backward(self._spec, self._machine)

    def forward(self, problem: Problem, out: Tensor | None = None) -> Result:
        """It writes to `out`, and returns that, if its kernels can."""
        if self._machine.follow():
            return self._forward(problem, out)
        with torch.cuda.device(self._machine.index):
            return self.forward(problem, out)

    def backward(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        if self._machine.follow():
            return self._backward(problem, result, d_out, d_lse)
        with torch.cuda.device(self._machine.index):
            return self.backward(problem, result, d_out, d_lse)
