"""A report as Markdown: a table for each suite, without the errors."""

from pathlib import Path

from undivided.cli.bench.report import Results


def save(report: list[Results], path: Path) -> None:
    path.write_text("\n\n".join(map(_section, report)) + "\n", encoding="utf-8")


def _section(results: Results) -> str:
    columns = results.columns
    table = [
        _line("Case", *(f"`{name}`" for name in columns), "Ratio"),
        "|---|" + "--:|" * (len(columns) + 1),
        *(_line(row.case, *map(row.figure_text, columns), results.ratio_text(row)) for row in results.rows),
    ]
    unit = f"{results.unit}, burst / sustained" if results.sustained else results.unit
    remarks = [f"- {remark}" for remark in (*results.summary().splitlines(), *results.notes())]
    parts = (
        f"## `{results.name}`: {results.title}",
        f"In {unit}, on {results.setting()}.",
        *map("\n".join, (table, remarks)),
    )
    return "\n\n".join(part for part in parts if part)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
