"""Plots of the losses and validation scores of one run, or of several runs overlaid."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from acot.utils.filesystem import save_image
from acot.viz import CHUNK_COLOR, REFERENCE_COLOR

Records = Sequence[Mapping[str, float]]  # The lines of metrics.jsonl

SUCCESS_TITLE = "Success rate on validation scenes"
# By panel title: each line's key in metrics.jsonl, label and color
PANELS = {
    "Flow loss": [
        ("action_loss", "head", CHUNK_COLOR),
        ("reference_loss", "EAR", REFERENCE_COLOR),
        ("validation_loss", "both, held out", "#1b1b1b"),
    ],
    "Held-out RMSE": [
        ("validation_action_rmse", "chunk", CHUNK_COLOR),
        ("validation_reference_rmse", "reference", REFERENCE_COLOR),
    ],
    SUCCESS_TITLE: [("validation_success_rate", "closed loop", CHUNK_COLOR)],
}
# By key in metrics.jsonl: the title of the panel that overlays the runs
OVERLAY_PANELS = {
    "action_loss": "Head's flow loss",
    "reference_loss": "EAR's flow loss",
    "validation_action_rmse": "Held-out chunk RMSE",
    "validation_reference_rmse": "Held-out reference RMSE",
    "validation_success_rate": SUCCESS_TITLE,
}
RUN_STYLES: list[dict[str, Any]] = [
    {"color": colormaps["tab10"](index), "linestyle": style} for style in ("-", "--") for index in range(10)
]
MAX_PLOTTED_RUNS = len(RUN_STYLES)
PANEL_WIDTH, PANEL_HEIGHT, DPI = 5.5, 3.8, 110  # Inches


def plot_losses(records: Records, file: Path) -> None:
    logged_keys = {key for record in records for key in record}
    panels = {title: lines for title, lines in PANELS.items() if lines[0][0] in logged_keys}
    figure = Figure((PANEL_WIDTH * len(panels), PANEL_HEIGHT), DPI, layout="constrained")
    grid = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]
    for axes, (title, lines) in zip(grid, panels.items(), strict=True):
        for key, label, color in lines:
            _draw_curve(axes, records, key, label=label, color=color)
        _configure_axes(axes, title, lines[0][0])
        axes.legend(frameon=False)
    _save_figure(figure, file)


def plot_run_curves(records_by_run: Mapping[str, Records], file: Path) -> None:
    """One panel per metric, with one line per run, for up to MAX_PLOTTED_RUNS runs."""
    logged_keys = {key for records in records_by_run.values() for record in records for key in record}
    panels = {key: title for key, title in OVERLAY_PANELS.items() if key in logged_keys}
    row_count, legend_row_count = math.ceil(len(panels) / 2), math.ceil(len(records_by_run) / 2)
    size = 2 * PANEL_WIDTH, PANEL_HEIGHT * row_count + 0.22 * legend_row_count + 0.2
    figure = Figure(size, DPI, layout="constrained")
    for panel_index, (key, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, 2, panel_index, sharex=next(iter(figure.axes), None))
        for records, style in zip(records_by_run.values(), RUN_STYLES, strict=False):
            _draw_curve(axes, records, key, **style)
        _configure_axes(axes, title, key)
    handles = [Line2D([], [], **style) for style in RUN_STYLES[: len(records_by_run)]]
    legend = figure.legend(handles, [" "] * len(handles), loc="outside upper left", ncols=2, frameon=False)
    # Set afterwards, because `legend` omits a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), records_by_run, strict=True):
        text.set(text=format_label(name, 56), parse_math=False)
    _save_figure(figure, file)


def format_label(text: str, max_length: int) -> str:
    """One line that retains both ends. Characters that the font lacks are escaped, so names stay distinct."""
    font = get_font(findfont(FontProperties()))
    text = "".join(
        char if char.isprintable() and font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in text
    )
    return text if len(text) <= max_length else f"{text[: max_length // 3]}…{text[-(2 * max_length // 3) :]}"


def _draw_curve(axes: Axes, records: Records, key: str, **style: Any) -> None:
    if points := [(record["step"], record[key]) for record in records if key in record]:
        marker = "o" if key.startswith("validation") or len(points) == 1 else ""
        axes.plot(*zip(*points, strict=True), marker=marker, markersize=3, **style)


def _configure_axes(axes: Axes, title: str, key: str) -> None:
    axes.set_title(title, loc="left")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if key.endswith("_loss"):
        axes.set_yscale("log")
    elif key.endswith("success_rate"):
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.set_ylim(0, 1.05 * axes.dataLim.y1 or 1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def _save_figure(figure: Figure, file: Path) -> None:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    save_image(file, Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
