"""Check and time one top-k call of ours."""

import functools

import torch

from undivided.cli.bench import graphs
from undivided.cli.bench.compare import WRONG, judge, run_in_bursts, run_in_graphs
from undivided.cli.bench.report import Row
from undivided.cli.bench.steps import Step
from undivided.cli.bench.topk import ours
from undivided.cli.bench.topk.accuracy import Reference
from undivided.cli.bench.topk.cases import TopKCase
from undivided.cli.bench.topk.layers import Layer

MOST_LAYERS = 64  # a single sequence reads so little of each that fewer would all stay in L2


def measure(case: TopKCase, device: torch.device) -> Row:
    """The row's figure is seconds per call. Decoding is timed as a server runs it, and the rest in bursts."""
    count = graphs.count_layers(case.cache_bytes(), MOST_LAYERS) if case.page else 1
    layers = [Layer(case, device, seed) for seed in range(count)]
    reference = functools.cache(lambda: Reference(case, layers[-1]))

    def error(step: Step) -> float:
        results = step.results()  # first, so that a refusal costs no reference
        return reference().error(results)

    contenders = {"undivided": ours.attention}
    if case.page:
        row = run_in_graphs(case, layers, contenders, error, device, sustained_seconds=0)
    else:
        row = run_in_bursts(case, layers[-1], contenders, error, device, sustained_seconds=0)
    judge(row, "undivided", WRONG)
    if row.figures:
        row.backend = ours.backend(case, layers[-1])
    return row
