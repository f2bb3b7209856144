"""What the command's figures share. They are drawn without pyplot, so they need no display."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

PANEL_INCHES = (4.4, 3.7)
LIMIT_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1.2}


def make_grid(n_panels: Mapping[str, int]) -> tuple[Figure, dict[str, list[Axes]]]:
    """A titled row of panels for each task."""
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * max(n_panels.values()), height * len(n_panels)), layout="constrained")
    rows = {}
    for task, row in zip(n_panels, figure.subfigures(len(n_panels), squeeze=False).flat, strict=True):
        row.suptitle(task, parse_math=False)
        rows[task] = list(row.subplots(1, n_panels[task], squeeze=False, sharex=True).flat)
        for axes in rows[task]:
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    return figure, rows


def series_style(index: int) -> dict[str, Any]:
    """A colour of Matplotlib's ten, and another kind of line when they repeat."""
    return {"color": f"C{index % 10}", "linestyle": ["-", ":", "-."][index // 10 % 3]}


def add_legend(axes: Axes, handles: Mapping[str, Any], has_limits: bool) -> None:
    """Put a legend under the row of ``axes``, where it hides nothing."""
    entries = {**handles, **({"limit": Line2D([], [], color="gray", **LIMIT_STYLE)} if has_limits else {})}
    n_columns = max(int(11 * axes.figure.bbox.width / axes.figure.dpi) // (8 + max(map(len, entries))), 1)
    legend = axes.figure.legend(entries.values(), entries, loc="outside lower center", ncols=n_columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def save(figure: Figure, path: Path) -> None:
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"The picture must be a file such as .png, .svg or .pdf, not {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
    print(f"Wrote {path}")
