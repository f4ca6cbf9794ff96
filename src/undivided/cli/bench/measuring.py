"""What a suite is: how it measures a row in its unit, and how the command's options vary it."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch

import undivided as ud
from undivided.cli.bench import limits, ours
from undivided.cli.bench.cases import Case
from undivided.cli.bench.compare import compare, describe
from undivided.cli.bench.engine import ours as engine_ours
from undivided.cli.bench.engine import timing as engine_timing
from undivided.cli.bench.engine.cases import EngineCase
from undivided.cli.bench.engine.peers import EngineContender
from undivided.cli.bench.peers import PEERS, flex
from undivided.cli.bench.report import Row
from undivided.cli.bench.steps import Contender
from undivided.cli.bench.topk import timing as topk_timing
from undivided.cli.bench.topk.cases import TopKCase

UNITS: dict[str, Callable[[float, float], float]] = {
    "TFLOP/s": lambda flops, seconds: flops / seconds / 1e12,
    "GFLOP/s": lambda flops, seconds: flops / seconds / 1e9,
    "GB/s": lambda size, seconds: size / seconds / 1e9,
    "milliseconds": lambda _, seconds: seconds * 1e3,
    "microseconds": lambda _, seconds: seconds * 1e6,
}


@dataclass(frozen=True)
class Suite:
    """Kernels, on tensors drawn for each case."""

    title: str
    cases: Sequence[Case]
    contenders: Mapping[str, Contender]  # the first is ours, and is set against the fastest of the others
    unit: str = "TFLOP/s"
    method: Callable[[Case, Mapping[str, Contender], torch.device], Row] = compare
    device: str = "cuda"
    packages: ClassVar[tuple[str, ...]] = ()

    def measure(self, case: Case) -> Row:
        device = torch.device(self.device)
        row = self.method(case, self.contenders, device)
        work = case.cache_bytes() if case.decode else case.flops(device)  # memory is what limits decoding
        _convert(row, self.unit, work)
        if next(iter(self.contenders)) in row.figures:
            row.backend = ours.backend(case, device)
        return row

    def against(self, wanted: Collection[str], tune_flex: bool) -> "Suite":
        """With only these peers. Tuned FlexAttention gets a name of its own, so that every report says which ran."""
        kept = {name: contender for name, contender in self.contenders.items() if name in wanted or name not in PEERS}
        if tune_flex and "flex" in kept:
            del kept["flex"]
            kept["flex-tuned"] = partial(flex, tuned=True)
        return replace(self, contenders=kept)

    def sustained(self, seconds: float) -> "Suite":
        return replace(self, method=partial(compare, sustained_seconds=seconds))

    def on(self, backend: str) -> "Suite":
        return replace(self, cases=[replace(case, backend=backend) for case in self.cases])


@dataclass(frozen=True)
class EagerSuite:
    """Code as a user writes it, with our attention and with PyTorch's. Every row must have a ratio, or it fails."""

    title: str
    cases: Sequence[Any]
    unit: str
    method: Callable[[Any, torch.device, bool], Row]  # of a case, the device and `tiny`; its figures are in `unit`
    packages: tuple[str, ...] = ()  # whose versions the figures depend on. Without the first, no row runs
    device: str = "cuda"
    backend: str = ""
    tiny: bool = False
    contenders: ClassVar[tuple[str, ...]] = ("undivided", "sdpa")

    def measure(self, case: Any) -> Row:
        with warnings.catch_warnings(), ud.use_backends(self.backend) if self.backend else contextlib.nullcontext():
            warnings.simplefilter("ignore")
            try:
                row = self.method(case, torch.device(self.device), self.tiny)
            except Exception as error:
                row = Row(str(case), failure=describe(error))
        gc.collect()  # a model holds cycles, and the next one needs its memory
        if "undivided" in row.figures:
            row.backend = self.backend or "automatic"
        return row

    def against(self, wanted: Collection[str], tune_flex: bool) -> "EagerSuite":
        """PyTorch's attention is the reference as well as the peer, so it always runs."""
        return self

    def on(self, backend: str) -> "EagerSuite":
        return replace(self, backend=backend)

    def shrunk(self, device: str) -> "EagerSuite":
        return replace(self, title=f"{self.title} (shrunk: the figures mean nothing)", device=device, tiny=True)


@dataclass(frozen=True)
class EngineSuite:
    """The steps of a serving engine, against peers."""

    title: str
    cases: Sequence[EngineCase]
    contenders: Mapping[str, EngineContender]  # the first is ours
    device: str = "cuda"
    sustained_seconds: float = 0
    unit: ClassVar[str] = "microseconds"
    packages: ClassVar[tuple[str, ...]] = ()

    def measure(self, case: EngineCase) -> Row:
        row = engine_timing.compare(case, self.contenders, torch.device(self.device), self.sustained_seconds)
        _convert(row, self.unit)
        return row

    def against(self, wanted: Collection[str], tune_flex: bool) -> "EngineSuite":
        kept = {name: contender for name, contender in self.contenders.items() if name in wanted or name not in PEERS}
        return replace(self, contenders=kept)

    def sustained(self, seconds: float) -> "EngineSuite":
        return replace(self, sustained_seconds=seconds)

    def on(self, backend: str) -> "EngineSuite":
        return replace(self, cases=[replace(case, backend=backend) for case in self.cases])


@dataclass(frozen=True)
class LimitSuite:
    """The steps of a serving engine, against the card's limits. A ratio is our time over the limit."""

    title: str
    cases: Sequence[Any]  # each has `all_bytes` and `flops`
    allowance: float  # the ratio above which a row is marked
    device: str = "cuda"
    unit: ClassVar[str] = "microseconds"
    contenders: ClassVar[tuple[str, ...]] = ("undivided", "limit")
    packages: ClassVar[tuple[str, ...]] = ()

    @property
    def rates(self) -> limits.Rates:
        return limits.measure(torch.device(self.device))

    def seconds(self, case: Any) -> Row:
        return engine_timing.compare(case, {"undivided": engine_ours.attention}, torch.device(self.device))

    def measure(self, case: Any) -> Row:
        row = self.seconds(case)
        row.figures["limit"] = self.rates.limit(case.all_bytes(), case.flops())
        if "undivided" in row.figures and not row.inaccurate:
            row.ratio = row.figures["undivided"] / row.figures["limit"]
        _convert(row, self.unit)
        return row

    def against(self, wanted: Collection[str], tune_flex: bool) -> "LimitSuite":
        return self

    def on(self, backend: str) -> "LimitSuite":
        return replace(self, cases=[replace(case, backend=backend) for case in self.cases])


@dataclass(frozen=True)
class TopKLimitSuite(LimitSuite):
    """Top-k calls, against the card's limits. `gathering` is the time for each query to load its own keys."""

    contenders: ClassVar[tuple[str, ...]] = ("undivided", "limit", "gathering")

    def seconds(self, case: TopKCase) -> Row:
        row = topk_timing.measure(case, torch.device(self.device))
        row.figures["gathering"] = case.gathered_bytes() / self.rates.bytes
        return row


@dataclass(frozen=True)
class StatedSuite:
    """Top-k calls, against a rate that is stated and not measured. The title and the column say which."""

    title: str
    cases: Sequence[TopKCase]
    baseline: str  # the column's name
    rate: Callable[[TopKCase], float]  # in FLOP/s
    device: str = "cuda"
    unit: ClassVar[str] = "TFLOP/s"
    packages: ClassVar[tuple[str, ...]] = ()

    @property
    def contenders(self) -> tuple[str, ...]:
        return "undivided", self.baseline

    def measure(self, case: TopKCase) -> Row:
        row = topk_timing.measure(case, torch.device(self.device))
        row.figures[self.baseline] = case.flops() / self.rate(case)
        if "undivided" in row.figures and not row.inaccurate:
            row.ratio = row.figures[self.baseline] / row.figures["undivided"]
        _convert(row, self.unit, case.flops())
        return row

    def against(self, wanted: Collection[str], tune_flex: bool) -> "StatedSuite":
        return self

    def on(self, backend: str) -> "StatedSuite":
        return replace(self, cases=[replace(case, backend=backend) for case in self.cases])


AnySuite = Suite | EagerSuite | EngineSuite | LimitSuite | StatedSuite


def _convert(row: Row, unit: str, work: float = 0) -> None:
    """From seconds."""
    for times in (row.figures, row.sustained or {}):
        times.update({name: UNITS[unit](work, seconds) for name, seconds in times.items()})
