"""Calls as a server makes them: from a CUDA graph, on one layer's cache after another, between matrix products.

Back to back, a call would find its cache in L2 and hide its start behind the end of the call before it.
"""

import gc
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from undivided.cli.bench import clocks
from undivided.cli.bench.steps import Step

Run = Callable[[], Sequence[Tensor]]

BYTES_BETWEEN_VISITS = 240_000_000  # to one layer's cache: several times an H100's 50 MB of L2
HUGE_CACHE = 2**31  # bytes, of which L2 keeps too little to be worth the memory of a second layer
MOST_LAYERS = 16
LEAST_CALLS = 8  # in a graph, to share the cost of its launch
TOKENS, WIDTH = 16, 1024  # of the product
RESOLUTION = 1e-8  # seconds. Noise must not take a difference of two times to zero or below


def count_layers(cache_bytes: int, most: int | None = None) -> int:
    """For a call that reads so much of its cache."""
    return 1 if cache_bytes >= HUGE_CACHE else min(2 + BYTES_BETWEEN_VISITS // cache_bytes, most or MOST_LAYERS)


@dataclass(frozen=True)
class Replay(Step):
    """A whole graph, whose results are those of its last call."""

    layers: Sequence[Step] = ()  # a graph holds only addresses, so these keep its tensors alive

    def results(self) -> Sequence[Tensor]:
        """Every replay writes to the same memory, where an earlier one's results must not pass for its own."""
        for result in self.run():
            result.fill_(torch.nan)
        return super().results()


class Model:
    """What all the contenders of a row share: the number of calls in a graph, and the product before each."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.device = device
        self.calls = layers * math.ceil(LEAST_CALLS / layers)
        self.hidden = torch.randn(TOKENS, WIDTH, device=device, dtype=torch.bfloat16)
        self.weight = torch.randn(WIDTH, WIDTH, device=device, dtype=torch.bfloat16)
        self.products = self.capture([Step(list, list)])

    def capture(self, layers: Sequence[Step]) -> Replay:
        """From one contender's step for each layer."""
        hidden, weight, last = self.hidden, self.weight, layers[-1]

        def run(calls: int = self.calls) -> Sequence[Tensor]:
            for call in range(calls):
                torch.mm(hidden, weight)
                results = layers[call % len(layers)].run()
            return results

        with last.scope():
            run(1)  # compiling and refusing must both happen outside a capture
            replay = _record(run) if self.device.type == "cuda" else run
        return Replay(replay, last.restore, last.scope, last.instead, layers)

    def time(
        self, replays: Mapping[str, Step], sustained_seconds: float = 0
    ) -> tuple[dict[str, float], dict[str, float] | None]:
        """Seconds per call without the products, in single replays and, if asked for, at the power limit."""
        graphs = {"products": self.products, **replays}
        for graph in graphs.values():
            with graph.scope():
                graph.run()  # the first replay uploads the graph
        rounds = clocks.rounds(graphs, dict.fromkeys(graphs, 1), clocks.device_seconds, self.device)
        products = rounds.pop("products")
        bursts = {name: self._per_call(times, products) for name, times in rounds.items()}
        if not sustained_seconds:
            return bursts, None
        medians = {name: statistics.median(times) for name, times in rounds.items()}
        means = clocks.sustain(replays, medians, sustained_seconds, self.device)
        return bursts, {name: self._per_call([mean], [statistics.median(products)]) for name, mean in means.items()}

    def _per_call(self, times: Sequence[float], products: Sequence[float]) -> float:
        net = statistics.median(whole - product for whole, product in zip(times, products, strict=True))
        return max(net / self.calls, RESOLUTION)


def _record(run: Run) -> Run:
    # A first call's imports leave cycles through its callers' frames, which hold that row's graphs. Destroying a graph
    # during a capture invalidates it, and since 2.9 PyTorch no longer collects beforehand.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay
