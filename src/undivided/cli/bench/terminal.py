"""The progress bar and the tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from undivided.cli.bench.report import Results, Row

WIDTH = 144
SUSTAINED_WIDTH = 200  # with two figures in each column


def progress(name: str, cases: Sequence[Any]) -> Iterator[Any]:
    # Refreshed between cases only: a drawing thread would take the interpreter from the calls being timed.
    yield from track(cases, name, auto_refresh=False, console=Console(stderr=True), transient=True)


def show(results: Results) -> None:
    table = Table("case", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in (*results.columns, "ratio"):
        table.add_column(heading, justify="right")
    for row in results.rows:
        cells = (_cell(row, name) for name in results.columns)
        table.add_row(row.case, *cells, results.ratio_text(row), style="bold red" if results.is_marked(row) else None)

    console = Console(width=SUSTAINED_WIDTH if results.sustained else WIDTH, markup=False, highlight=False)
    legend = ", burst / sustained" if results.sustained else ""
    legend += " (relative error)" if any(row.errors for row in results.rows) else ""
    console.print(f"{results.name}: {results.title}, in {results.unit}{legend}", style="bold")
    console.print(results.setting(), style="dim")
    console.print(table)
    if summary := results.summary():
        console.print(summary, style="bold")
    for note in results.notes():
        console.print(note, style="dim")
    console.print()


def _cell(row: Row, name: str) -> str:
    text = row.figure_text(name)
    return f"{text} ({row.errors[name]:.1e})".replace("e-0", "e-") if name in row.errors else text
