"""Check and time the contenders on one step of an engine."""

import functools
from collections.abc import Mapping

import torch

from undivided.cli.bench import graphs
from undivided.cli.bench.compare import WRONG, WRONG_IN_FP8, judge, run_in_graphs
from undivided.cli.bench.engine import ours
from undivided.cli.bench.engine.accuracy import Reference
from undivided.cli.bench.engine.cases import EngineCase
from undivided.cli.bench.engine.layers import Layer
from undivided.cli.bench.engine.peers import EngineContender
from undivided.cli.bench.report import Row
from undivided.cli.bench.steps import Step


def compare(
    case: EngineCase, contenders: Mapping[str, EngineContender], device: torch.device, sustained_seconds: float = 0
) -> Row:
    """The row's figures are seconds per call."""
    layers = [Layer(case, device, seed) for seed in range(graphs.count_layers(case.cache_bytes()))]
    reference = functools.cache(Reference)

    def error(step: Step) -> float:
        return reference(*(step.instead or (case, layers[-1]))).error(*step.results())

    row = run_in_graphs(case, layers, contenders, error, device, sustained_seconds)
    subject = next(iter(contenders))
    # The peers may compute in other dtypes, so their errors are no measure of ours.
    judge(row, subject, WRONG_IN_FP8 if case.fp8 == "all" else WRONG, as_accurate=False)
    if subject in row.figures:
        row.backend = ours.backend(case, layers[-1])
    return row
