"""Turns results into Markdown tables in docs/performance.md, and into the README's chart."""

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
    """Replace the table that follows the section's marker."""
    page, marker = DOCS / "performance.md", f"<!-- bench: {section} -->\n"
    page.write_text(re.sub(rf"{marker}(\|.*\n)*", lambda _: marker + markdown(rows), page.read_text()))
    if section in ("dense", "sparse"):
        _draw(page.read_text())


def _draw(page):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    bars = {}
    for table in re.findall(r"<!-- bench: (?:dense|sparse) -->\n((?:\|.*\n)+)", page):
        heading, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in (dict(zip(heading, line)) for line in lines):
            if row["strategy"] in ("AllReduce", "compressed"):
                bars[f"{row['workload']}, {row['link']}" + ", compressed" * (row["strategy"] == "compressed")] = float(
                    row["x peer"]
                )
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(7.5, 0.8 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="steps a second, relative to MultiWorkerMirroredStrategy")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
