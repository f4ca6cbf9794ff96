"""Seconds per call, on the device or on the host, and the rounds in which contenders take turns."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from undivided.cli.bench.steps import Step

Clock = Callable[[Step, int, torch.device], float]

ROUNDS = 7
BURST_SECONDS = 5e-3
MOST_REPEATS = 30
# The GPU spins for this many cycles while the host queues a burst behind it, so the burst runs without gaps.
DELAY_CYCLES = 3_000_000
DELAY_CYCLES_PER_CALL = 1_500_000
SETTLING = 1 / 3  # of a sustained turn is not timed, while the clock falls to what the power limit allows
HOST_SHARE = 0.9  # of a call's time on the GPU. A slower host leaves gaps


def device_seconds(step: Step, repeats: int, device: torch.device, lead_in: int = 0) -> float:
    """On a GPU, the timed calls are queued behind `lead_in` untimed ones, or else behind a delay."""
    if device.type == "cpu":
        return host_seconds(step, repeats, device)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    with step.scope():
        for _ in range(lead_in):
            step.run()
        if not lead_in:
            _occupy(device, repeats)
        start.record()
        for _ in range(repeats):
            step.run()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def host_seconds(step: Step, repeats: int, device: torch.device) -> float:
    """The device is kept busy meanwhile, so a call that waits for it is charged the wait."""
    with step.scope():
        _occupy(device, repeats)
        start = time.perf_counter()
        for _ in range(repeats):
            step.run()
        elapsed = time.perf_counter() - start
    synchronize(device)
    return elapsed / repeats


def take_turns(steps: Mapping[str, Step], clock: Clock, device: torch.device) -> dict[str, float]:
    """Each step's median over rounds of bursts."""
    fitting = {name: int(BURST_SECONDS / clock(step, 1, device)) for name, step in steps.items()}
    repeats = {name: min(max(count, 1), MOST_REPEATS) for name, count in fitting.items()}
    return {name: statistics.median(times) for name, times in rounds(steps, repeats, clock, device).items()}


def rounds(
    steps: Mapping[str, Step], repeats: Mapping[str, int], clock: Clock, device: torch.device
) -> dict[str, list[float]]:
    """Each step's time in each round. The order changes, so that none always meets a cool card or a hot one."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for seed in range(ROUNDS):
        for name in random.Random(seed).sample(list(steps), len(steps)):
            samples[name].append(clock(steps[name], repeats[name], device))
    return samples


def sustain(
    steps: Mapping[str, Step], bursts: Mapping[str, float], seconds: float, device: torch.device
) -> dict[str, float]:
    """Each step's mean when it runs back to back for about `seconds`. One that the host cannot feed is left out.

    Each has two turns, in an order and then in its reverse, so a steady warming of the card costs all the same.
    """
    names = [name for name, step in steps.items() if _keeps_busy(step, bursts[name], device)]
    means = dict.fromkeys(names, 0.0)
    for name in (*names, *reversed(names)):
        calls = seconds / 2 / bursts[name]
        lead_in, repeats = math.ceil(calls * SETTLING), math.ceil(calls * (1 - SETTLING))
        means[name] += device_seconds(steps[name], repeats, device, lead_in) / 2
    return means


def _keeps_busy(step: Step, burst: float, device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    repeats = min(math.ceil(BURST_SECONDS / burst), MOST_REPEATS)
    return min(host_seconds(step, repeats, device) for _ in range(2)) < HOST_SHARE * burst


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _occupy(device: torch.device, calls: int) -> None:
    if device.type == "cuda":
        torch.cuda._sleep(DELAY_CYCLES + calls * DELAY_CYCLES_PER_CALL)
