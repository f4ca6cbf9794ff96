"""What a run found, and its form in JSON."""

import contextlib
import importlib.metadata
import json
import platform
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from undivided.core import devices

LONGEST_REASON = 400  # characters. A compiler's log belongs in the JSON
MARK = "(!)"


@dataclass
class Row:
    """The dictionaries are keyed by contender."""

    case: str
    figures: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why it did not run, or why its figure does not count
    backend: str = ""  # the one of ours that ran
    ratio: float | None = None  # the first contender's speed over that of the fastest accurate other one
    inaccurate: bool = False  # the first contender's error was too large for a ratio
    # Like `figures` and `ratio`, at the power limit. None if that was not asked for.
    sustained: dict[str, float] | None = None
    sustained_ratio: float | None = None
    failure: str = ""  # why there is no ratio, in a suite where every row must have one

    def figure_text(self, name: str) -> str:
        if name not in self.figures:
            return "-"
        figures = [self.figures[name]] if self.sustained is None else [self.figures[name], self.sustained.get(name)]
        return " / ".join("-" if x is None else f"{x:.{0 if x >= 100 else 1 if x >= 10 else 2}f}" for x in figures)

    def ratio_text(self) -> str:
        ratios = [self.ratio] if self.sustained is None else [self.ratio, self.sustained_ratio]
        return self.fault or " / ".join("-" if ratio is None else f"{ratio:.2f}" for ratio in ratios)

    @property
    def fault(self) -> str:
        """The word that stands in place of the ratio, if the row fails the run."""
        return "wrong" if self.inaccurate else "failed" if self.failure else ""


@dataclass
class Results:
    """Of one suite."""

    name: str
    title: str
    unit: str
    machine: str
    contenders: list[str]
    rows: list[Row] = field(default_factory=list)
    # If given, a ratio is a time over its limit, so that less is better, and those above this one are marked.
    allowance: float | None = None

    @property
    def columns(self) -> list[str]:
        """The contenders that ran at least one row."""
        return [name for name in self.contenders if any(name in row.figures for row in self.rows)]

    @property
    def sustained(self) -> bool:
        return any(row.sustained is not None for row in self.rows)

    def is_marked(self, row: Row) -> bool:
        return self.allowance is not None and row.ratio is not None and row.ratio > self.allowance

    def ratio_text(self, row: Row) -> str:
        return f"{MARK} {row.ratio_text()}" if self.is_marked(row) else row.ratio_text()

    def setting(self) -> str:
        backends = Counter(row.backend for row in self.rows if row.backend)
        names = [name if count == len(self.rows) else f"{name} in {count} rows" for name, count in backends.items()]
        return f"{self.machine}; our back end: {', '.join(names) or 'none ran'}"

    def summary(self) -> str:
        lines = {
            "": [(row.ratio, row.case) for row in self.rows if row.ratio],
            "sustained: ": [(row.sustained_ratio, row.case) for row in self.rows if row.sustained_ratio],
        }
        means = [label + self._mean_and_worst(ratios) for label, ratios in lines.items() if ratios]
        if self.allowance is not None:
            marked = sum(map(self.is_marked, self.rows))
            means.append(f"{marked} of {len(self.rows)} rows take over {self.allowance} times their limit {MARK}")
        failed = sum(bool(row.failure) for row in self.rows)
        return "\n".join([*means, f"{failed} of {len(self.rows)} rows failed"] if failed else means)

    def notes(self) -> Iterator[str]:
        """Why a figure or a ratio is missing."""
        cases = defaultdict(list)
        for row in self.rows:
            for name, reason in row.refusals.items():
                verb = "does not count in" if name in row.figures else "did not run"
                cases[f"{name} {verb}", reason].append(row.case)
            if row.failure:
                cases["failed in", row.failure].append(row.case)
        for (what, reason), affected in cases.items():
            which = affected[0] if len(affected) == 1 else f"{len(affected)} rows"
            yield f"{what} {which}: {textwrap.shorten(reason, LONGEST_REASON)}"
        if any(row.sustained is not None and len(row.sustained) < len(row.figures) for row in self.rows):
            yield "A sustained figure is missing where the host cannot issue calls as fast as the GPU finishes them."

    def _mean_and_worst(self, ratios: list[tuple[float, str]]) -> str:
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        worst, case = min(ratios) if self.allowance is None else max(ratios)
        return f"geometric mean {mean:.3f} over {len(ratios)} of {len(self.rows)} rows, worst {worst:.3f} ({case})"


def describe_machine(device: torch.device) -> str:
    gpu = devices.describe(device)
    if gpu is None:
        return f"{platform.machine()} CPU, threads: {torch.get_num_threads()}, torch {torch.__version__}"
    cudnn = f", cuDNN {'.'.join(map(str, gpu.cudnn))}" if gpu.cudnn else ""
    return f"{gpu.name}, torch {torch.__version__}{cudnn}"


def describe_packages(names: Sequence[str]) -> Iterator[str]:
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def save(report: list[Results], path: Path) -> None:
    path.write_text(json.dumps([asdict(results) for results in report], indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> list[Results]:
    saved = json.loads(path.read_text(encoding="utf-8"))
    return [Results(**{**results, "rows": [Row(**row) for row in results["rows"]]}) for results in saved]
