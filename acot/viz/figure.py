"""The static PNG figure of an episode trace."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from acot.utils.filesystem import IMAGE_COMMENT, write_atomically
from acot.viz import CHUNK_COLOR, REFERENCE_COLOR
from acot.viz.episode_trace import EpisodeTrace
from acot.viz.frame_buffers import KeyframeBuffer
from acot.viz.trajectories import Workspace, infer_workspace

WIDTH_INCHES, DPI = 7.0, 300  # The width of a two-column paper
MAX_PLAN_COUNT = 12
TICK_STEPS = (1, 2, 2.5, 5, 10)
MONITOR_COLOR, ALARM_COLOR = "#7048e8", "#e03131"
EXECUTED_STYLE: dict[Any, Any] = {"color": "#1b1b1b", "linewidth": 0.6, "zorder": 4}
CHUNK_STYLE: dict[Any, Any] = {"color": CHUNK_COLOR, "linewidth": 2, "alpha": 0.85, "zorder": 3}
REFERENCE_STYLE: dict[Any, Any] = {
    "color": REFERENCE_COLOR,
    "linewidth": 0.4,
    "marker": "o",
    "markersize": 2.2,
    "markeredgewidth": 0,
    "zorder": 5,
}
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # Never parse user-provided text as mathtext.
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlelocation": "left",
    "axes.titlepad": 3,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.linewidth": 0.3,
    "legend.frameon": False,
    **{f"{axis}tick.labelsize": 6 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.5 for axis in "xy"},
    **{f"{axis}tick.major.size": 2 for axis in "xy"},
}


def write_figure(trace: EpisodeTrace, keyframes: KeyframeBuffer, file: Path) -> None:
    with matplotlib.rc_context(RC_PARAMS), write_atomically(file) as temporary_path:
        _build_figure(trace, keyframes).savefig(
            temporary_path, dpi=DPI, format="png", metadata={"Comment": IMAGE_COMMENT}
        )


def _build_figure(trace: EpisodeTrace, keyframes: KeyframeBuffer) -> Figure:
    action_dim = trace.embodiment.action_dim
    column_count = min(action_dim, 3 if action_dim in (5, 6, 9) else 4)
    row_count = math.ceil((action_dim + 1) / column_count)  # One extra cell for the legend
    plan_indices = _select_plans(trace)
    workspace = infer_workspace(trace.embodiment, trace.episode, trace.arms)
    images = next(iter(keyframes.images.values()), {}).values()
    aspect_ratios = [min(1.5, image.shape[0] / image.shape[1]) for image in images]
    heights = [
        0.8 * sum(aspect_ratios) + 0.2 if aspect_ratios else 0.01,
        1.1 * row_count + 0.2,
        2.1 if workspace else 1.6,
    ]

    figure = Figure(figsize=(WIDTH_INCHES, sum(heights) + 0.25), layout="constrained")
    instructions = dict.fromkeys(text for _, text in trace.instruction_changes)
    title = f"{trace.episode.name}: {' / '.join(instructions)}"
    # Matplotlib's own wrapping would parse the text as mathtext.
    lines = textwrap.wrap(_sanitize_label(title), 100, max_lines=2, placeholder=" …")
    figure.suptitle("\n".join(lines), x=0.008, ha="left", fontsize=8)
    grid = figure.add_gridspec(3, 1, height_ratios=heights)
    if aspect_ratios:
        _draw_keyframes(figure.add_subfigure(grid[0]), trace, keyframes, aspect_ratios)
    action_figure = figure.add_subfigure(grid[1])
    cells = action_figure.subplots(row_count, column_count, squeeze=False).ravel()
    for index, axes in enumerate(cells[:action_dim]):
        _draw_action_dimension(axes, trace, index, plan_indices)
        _configure_time_axis(axes, trace, has_labels=index >= (action_dim - 1) // column_count * column_count)
    for axes in cells[action_dim:]:
        axes.set_axis_off()
    legend = cells[action_dim].legend(handles=_build_legend_handles(trace), loc="center", borderaxespad=0)
    legend.set_in_layout(False)

    bottom_figure = figure.add_subfigure(grid[2])
    bottom_grid = bottom_figure.add_gridspec(2, 2, width_ratios=[1.7, 1])
    error_axes, monitor_axes = (
        bottom_figure.add_subplot(bottom_grid[row, 0] if workspace else bottom_grid[row, :])
        for row in range(2)
    )
    _draw_errors(error_axes, trace)
    _draw_monitor(monitor_axes, trace)
    if workspace:
        _draw_workspace(
            bottom_figure.add_subplot(bottom_grid[:, 1], projection="3d"), trace, workspace, plan_indices
        )
    return figure


def _select_plans(trace: EpisodeTrace) -> list[int]:
    """Select the worst plan, and others that are far enough apart to be legible."""
    length, horizon = len(trace.episode), trace.long_horizon_predictions.steps[-1]
    min_gap = max(min(horizon, length / 3), length / MAX_PLAN_COUNT)
    selected = trace.worst_plan_indices[:1]
    for plan_index, frame in enumerate(trace.plan_frames):
        if (np.abs(trace.plan_frames[selected] - frame) >= min_gap).all():
            selected.append(plan_index)
    return selected


def _sanitize_label(text: str, max_length: int = 1000) -> str:
    """Replace unprintable characters. Truncate at the start, because names usually differ at the end."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"


def _convert_to_time(trace: EpisodeTrace, frames: np.ndarray | int) -> np.ndarray:
    return np.divide(frames, trace.embodiment.fps or 1)


def _configure_time_axis(axes: Axes, trace: EpisodeTrace, *, has_labels: bool) -> None:
    axes.set_xlim(0, float(_convert_to_time(trace, max(1, len(trace.episode) - 1))))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=TICK_STEPS))
    axes.grid(alpha=0.5)
    axes.tick_params(labelbottom=has_labels)
    if has_labels:
        axes.set_xlabel("time (s)" if trace.embodiment.fps else "step", labelpad=1)


def _get_sample_range_style(trace: EpisodeTrace) -> dict[str, Any]:
    return {"color": REFERENCE_COLOR if trace.references else CHUNK_COLOR, "alpha": 0.18, "linewidth": 0}


def _build_legend_handles(trace: EpisodeTrace) -> list[Any]:
    handles: list[Any] = [
        Line2D([], [], label="executed", **EXECUTED_STYLE),
        Line2D([], [], label="chunk", **CHUNK_STYLE),
    ]
    if trace.references:
        handles.append(Line2D([], [], label="reference", **REFERENCE_STYLE))
    if (sample_count := trace.long_horizon_predictions.samples.shape[1]) > 1:
        handles.append(Patch(label=f"range of {sample_count} samples", **_get_sample_range_style(trace)))
    return handles


def _draw_keyframes(
    subfigure: SubFigure, trace: EpisodeTrace, keyframes: KeyframeBuffer, aspect_ratios: list[float]
) -> None:
    grid = subfigure.subplots(
        len(aspect_ratios), len(keyframes.images), squeeze=False, height_ratios=aspect_ratios
    )
    for column, (frame, images) in zip(grid.T, keyframes.images.items(), strict=True):
        time = f"{_convert_to_time(trace, frame):.1f} s" if trace.embodiment.fps else f"step {frame}"
        column[0].set_title(time, loc="center", fontsize=6)
        for axes, (camera, image) in zip(column, images.items(), strict=True):
            axes.imshow(image)
            axes.set(xticks=[], yticks=[], frame_on=False)
            if frame == 0:
                axes.set_ylabel(_sanitize_label(camera.rpartition(".")[2], 14), fontsize=6)


def _draw_action_dimension(axes: Axes, trace: EpisodeTrace, index: int, plan_indices: list[int]) -> None:
    action, length = trace.embodiment.actions[index], len(trace.episode)
    axes.plot(_convert_to_time(trace, np.arange(length)), trace.episode.action[:, index], **EXECUTED_STYLE)
    for plan_index in plan_indices:
        for predictions, style in ((trace.chunks, CHUNK_STYLE), (trace.references, REFERENCE_STYLE)):
            if predictions:
                frames = trace.plan_frames[plan_index] + predictions.steps
                times = _convert_to_time(trace, frames[frames < length])
                samples = predictions.samples[plan_index, ..., index][:, frames < length]
                axes.plot(times, samples[0], **style)
                if predictions is trace.long_horizon_predictions:
                    axes.fill_between(times, samples.min(0), samples.max(0), **_get_sample_range_style(trace))
    low, high = trace.axis_ranges[index]
    axes.set_ylim(min(low, axes.get_ylim()[0]), max(high, axes.get_ylim()[1]))
    axes.set_title(_sanitize_label(action.name + (f" ({action.unit})" if action.unit else ""), 26))


def _draw_errors(axes: Axes, trace: EpisodeTrace) -> None:
    times = _convert_to_time(trace, trace.plan_frames)
    for predictions, color in ((trace.chunks, CHUNK_COLOR), (trace.references, REFERENCE_COLOR)):
        if predictions:
            axes.plot(times, predictions.errors, color=color, **_get_line_style(trace))
    axes.set(title="RMS error of each plan (standard deviations)", ylim=(0, None))
    _configure_time_axis(axes, trace, has_labels=False)


def _draw_monitor(axes: Axes, trace: EpisodeTrace) -> None:
    times = _convert_to_time(trace, trace.plan_frames)
    axes.plot(times, trace.scores, color=MONITOR_COLOR, **_get_line_style(trace))
    if trace.threshold is not None:
        axes.axhline(trace.threshold, color=ALARM_COLOR, linewidth=0.6, linestyle="--", label="threshold")
        if trace.alarms.any():
            alarms = times[trace.alarms], trace.scores[trace.alarms]
            axes.plot(*alarms, "o", color=ALARM_COLOR, markersize=2.5, label="alarm")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize=6, borderaxespad=0)
    axes.set(title="Monitor score", ylim=(0, 1.15 * max(trace.scores.max(), trace.threshold or 0) or 1))
    _configure_time_axis(axes, trace, has_labels=True)


def _get_line_style(trace: EpisodeTrace) -> dict[str, Any]:
    return {"linewidth": 0.9, "marker": "." if len(trace.plan_frames) < 40 else "", "markersize": 3}


def _draw_workspace(axes: Any, trace: EpisodeTrace, workspace: Workspace, plan_indices: list[int]) -> None:
    points = []
    for end_effector in workspace.end_effectors:
        axes.plot(*end_effector.executed_path.T, **EXECUTED_STYLE)
        points.append(end_effector.executed_path)
        for plan_index in plan_indices:
            for predictions, style in ((trace.chunks, CHUNK_STYLE), (trace.references, REFERENCE_STYLE)):
                if predictions:
                    path = end_effector.compute_paths(
                        trace.plan_frames[plan_index], predictions.steps, predictions.samples[plan_index, :1]
                    )[0]
                    points.append(
                        path[trace.plan_frames[plan_index] + predictions.steps < len(trace.episode)]
                    )
                    axes.plot(*points[-1].T, **style)
    low, high = np.vstack(points).min(0), np.vstack(points).max(0)
    extents = np.maximum(high - low, 0.8 * (high - low).max() or 1)
    for name, center, extent in zip("xyz", (low + high) / 2, extents, strict=True):
        axis = getattr(axes, f"{name}axis")
        axes.set(**{f"{name}lim": (center - extent / 2, center + extent / 2)})
        axis.set_major_locator(MaxNLocator(3, steps=TICK_STEPS))
        axis.set_pane_color("white")
        axis.set_label_text(name)
        axis.labelpad = -5
    axes.set_box_aspect(extents, zoom=0.85)  # The same scale on every axis
    axes.tick_params(pad=-2, labelsize=5)
    axes.set_title(
        _sanitize_label("End-effector path" + (f" ({workspace.unit})" if workspace.unit else ""), 33)
    )
