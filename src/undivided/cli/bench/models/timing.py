"""Check and time one row, by the wall clock."""

import statistics
import time
from collections.abc import Callable

import torch

from undivided.cli.bench import clocks
from undivided.cli.bench.compare import describe, noting_refusal
from undivided.cli.bench.models import checking
from undivided.cli.bench.models.cases import ModelCase
from undivided.cli.bench.models.running import Workload
from undivided.cli.bench.report import Row

WARM_UP_STEPS = 2
ROUNDS, ROUND_SECONDS = 5, 0.15
PAIRS, MOST_PAIRS, TURN_SECONDS = 4, 16, 0.1
AGREEMENT = 1.05  # the largest of the pairs' ratios over the least, below which no more are needed

Times = dict[str, float]  # each contender's seconds for one step
Turn = Callable[[str, int], float]  # times so many steps of a contender
Pace = Callable[[ModelCase, Turn, Times], Times]  # from a first estimate to the result


def in_rounds(_case: ModelCase, turn: Turn, estimates: Times) -> Times:
    """Each contender's median."""
    steps = {name: max(round(ROUND_SECONDS / seconds), 1) for name, seconds in estimates.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(ROUNDS):
        for name in reversed(steps) if number % 2 else steps:
            samples[name].append(turn(name, steps[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def in_pairs(case: ModelCase, turn: Turn, estimates: Times) -> Times:
    """The means over those pairs of neighbouring turns whose ratios lie in the middle half.

    A shared host's speed changes from one moment to the next, so two medians may come from different speeds. That
    matters for decoding, which the host may bound, and so gets more pairs while they disagree.
    """
    first, second = estimates
    steps = max(round(TURN_SECONDS / statistics.fmean(estimates.values())), 1)  # the same, as each turn ends in a wait

    def ratio(pair: Times) -> float:
        return pair[first] / pair[second]

    pairs: list[Times] = []
    while len(pairs) < (MOST_PAIRS if case.task == "decode" else PAIRS):
        pairs += [{name: turn(name, steps) for name in order} for order in ((first, second), (second, first))]
        pairs.sort(key=ratio)
        if len(pairs) >= PAIRS and ratio(pairs[-1]) < AGREEMENT * ratio(pairs[0]):
            break
    middle = pairs[len(pairs) // 4 : len(pairs) - len(pairs) // 4]
    return {name: statistics.geometric_mean(pair[name] for pair in middle) for name in estimates}


def measure(case: ModelCase, device: torch.device, tiny: bool, pace: Pace = in_rounds) -> Row:
    """The figures are steps a second. A row that fails its check is still timed, but gets no ratio."""
    row = Row(str(case))
    workload = Workload.build(case.shrunk() if tiny else case, device)
    _check(row, workload)

    columns = {"undivided": "undivided", "sdpa": case.model.peer}  # a row's name says if its peer is another

    def turn(name: str, steps: int) -> float:
        return _seconds(workload, columns[name], steps, device)

    times = {}
    for name in columns:
        with noting_refusal(row, name):
            turn(name, WARM_UP_STEPS)
            times[name] = turn(name, 1)
    if not tiny:
        times = (in_rounds if row.refusals else pace)(case, turn, times)
    row.figures = {name: 1 / seconds for name, seconds in times.items()}

    if row.refusals and not row.failure:
        row.failure = f"{' and '.join(row.refusals)} did not run"
    if not row.failure:
        row.ratio = row.figures["undivided"] / row.figures["sdpa"]
    return row


def _check(row: Row, workload: Workload) -> None:
    case = workload.case
    try:
        errors = checking.errors(workload)
    except Exception as error:
        row.failure = f"in the check, {describe(error)}"
        return
    row.errors["undivided"] = max(errors.values())
    if far := [f"{part} {error:.2g}" for part, error in errors.items() if error > checking.tolerance(part, case.dtype)]:
        row.inaccurate, row.failure = True, f"differs from {case.model.reference}: {', '.join(far)}"


def _seconds(workload: Workload, implementation: str, steps: int, device: torch.device) -> float:
    """Of one step. The host may run ahead of the device until the last, as it does in training."""
    workload.model.train(workload.case.task == "train")
    with workload.using(implementation):
        clocks.synchronize(device)
        start = time.perf_counter()
        for _ in range(steps):
            workload.step()
        clocks.synchronize(device)
        return (time.perf_counter() - start) / steps
