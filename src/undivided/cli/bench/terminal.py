"""The progress bar and the tables."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from undivided.cli.bench.cases import Case
from undivided.cli.bench.report import Results, Row

WIDTH = 128
LONGEST_REFUSAL = 3 * WIDTH  # a compiler's log belongs in the JSON


def progress(name: str, cases: Sequence[Case]) -> Iterator[Case]:
    # Refreshed between cases only: a drawing thread would take the interpreter from the calls being timed.
    yield from track(cases, name, auto_refresh=False, console=Console(stderr=True), transient=True)


def show(results: Results) -> None:
    table = Table("case", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in (*results.columns, "ratio"):
        table.add_column(heading, justify="right")
    for row in results.rows:
        table.add_row(row.case, *(_cell(row, name) for name in results.columns), _ratio(row))

    console = Console(width=WIDTH, markup=False, highlight=False)
    legend = " (relative error)" if any(row.errors for row in results.rows) else ""
    console.print(f"{results.name}: {results.title}, in {results.unit}{legend}", style="bold")
    console.print(results.setting(), style="dim")
    console.print(table)
    if summary := results.summary():
        console.print(summary, style="bold")
    for note in _refusals(results):
        console.print(note, style="dim")
    console.print()


def _cell(row: Row, name: str) -> str:
    if name not in row.figures:
        return "-"
    figure = row.figures[name]
    text = f"{figure:.0f}" if figure >= 100 else f"{figure:.1f}"
    return f"{text} ({row.errors[name]:.1e})".replace("e-0", "e-") if name in row.errors else text


def _ratio(row: Row) -> str:
    if row.inaccurate:
        return "wrong"
    return "-" if row.ratio is None else f"{row.ratio:.2f}"


def _refusals(results: Results) -> Iterator[str]:
    cases = defaultdict(list)
    for row in results.rows:
        for name, reason in row.refusals.items():
            cases[name, reason].append(row.case)
    for (name, reason), refused in cases.items():
        which = refused[0] if len(refused) == 1 else f"{len(refused)} rows"
        yield f"{name} did not run {which}: {textwrap.shorten(reason, LONGEST_REFUSAL)}"
