"""Check and time one row, by the wall clock."""

import statistics
import time

import torch

from undivided.cli.bench import clocks
from undivided.cli.bench.compare import describe, noting_refusal
from undivided.cli.bench.models import checking
from undivided.cli.bench.models.cases import ModelCase
from undivided.cli.bench.models.running import Workload
from undivided.cli.bench.report import Row

WARM_UP_STEPS = 2
USUAL, BRIEF = (5, 0.15), (3, 0.1)  # the rounds, and the seconds of each


def measure(case: ModelCase, device: torch.device, tiny: bool, pace: tuple[int, float] = USUAL) -> Row:
    """The figures are steps a second. A row that fails its check is still timed, but gets no ratio."""
    row = Row(str(case))
    workload = Workload.build(case.shrunk() if tiny else case, device)
    _check(row, workload)

    rounds, round_seconds = (1, 0) if tiny else pace
    columns = {"undivided": "undivided", "sdpa": case.model.peer}  # a row's name says if its peer is another
    steps = {}
    for name, implementation in columns.items():
        with noting_refusal(row, name):
            _seconds(workload, implementation, WARM_UP_STEPS, device)
            steps[name] = max(round(round_seconds / _seconds(workload, implementation, 1, device)), 1)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in reversed(steps) if number % 2 else steps:
            samples[name].append(_seconds(workload, columns[name], steps[name], device))
    row.figures = {name: 1 / statistics.median(times) for name, times in samples.items()}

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
