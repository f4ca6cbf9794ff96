"""Sees what reaches a back end."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from undivided.backends.common.plans import KernelPlan
from undivided.ops import passes


def forward_problems(monkeypatch, keep=lambda problem: problem.canonical()):
    """A list that gains what `keep` makes of each forward pass's problem."""
    seen, forward, planned_forward = [], passes.forward, KernelPlan.forward

    def spy(choice, problem):
        if not choice.is_planned:
            seen.append(keep(problem))
        return forward(choice, problem)

    def planned_spy(plan, problem, *out):
        seen.append(keep(problem))
        return planned_forward(plan, problem, *out)

    monkeypatch.setattr(passes, "forward", spy)
    monkeypatch.setattr(KernelPlan, "forward", planned_spy)
    return seen


def kernels_on_the_gpu(call):
    """The names of those that a call runs, in order. It runs twice, since the first time may load them."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA" and "Memset" not in event.name]
    return [event.name for event in sorted(events, key=lambda event: event.time_range.start)]


class LargestTensor(TorchDispatchMode):
    elements = operators = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        returned = function(*args, **kwargs or {})
        self.operators += 1
        for x in tree_leaves(returned):
            if isinstance(x, torch.Tensor):
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.element_size())
        return returned
