"""Turns results into Markdown tables in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else value


def markdown(rows):
    columns = list({name: None for row in rows for name in row})
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(name, "")) for name in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(section, rows):
    """Replace the table that follows the section's marker. A section with no marker is not in the manual."""
    page, marker = DOCS / "performance.md", f"<!-- bench: {section} -->\n"
    page.write_text(re.sub(rf"{marker}(\|.*\n)*", lambda _: marker + markdown(rows), page.read_text()))
