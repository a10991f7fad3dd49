"""An ablation's plot: for each suite or dataset, the scores and their differences from the baseline."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acot.ablation.comparison import Interval
from acot.ablation.summary import AblationSummary, ErrorScores, Scores
from acot.utils.filesystem import write_atomically
from acot.viz import CHUNK_COLOR, REFERENCE_COLOR
from acot.viz.losses import format_label

GRAY = "#868e96"


def plot_ablation(summary: AblationSummary, path: Path) -> None:
    variants, baseline, has_suites = summary["variants"], summary["baseline"], bool(summary["episodes"])
    episode_counts = summary["episodes"] or summary["held_out_episodes"]
    height = min(100, len(episode_counts) * (1.1 + 0.38 * len(variants)) + 0.3)
    figure = Figure(figsize=(10, height), layout="constrained")
    # Each dataset has its own units.
    grid = figure.subplots(
        len(episode_counts), 2, sharey=True, sharex="col" if has_suites else "none", squeeze=False
    )
    for (score_axes, difference_axes), (name, episode_count) in zip(
        grid, episode_counts.items(), strict=True
    ):
        difference_axes.axvline(0, color=GRAY, linewidth=1)
        for row, variant in enumerate(variants.values()):
            if scores := variant["suites"].get(name):
                _draw_scores(score_axes, difference_axes, row, scores["success_rate"], scores, 100)
            elif errors := variant["datasets"].get(name):
                _draw_scores(score_axes, difference_axes, row, errors["action_rmse"], errors, 1)
        if has_suites:
            score_axes.set_xlim(0, 100)
            titles = (
                f"{name}: success on {episode_count} scenes, %",
                f"{name}: difference from {baseline}, points",
            )
        else:
            label = format_label(Path(name).name, 24)
            titles = f"{label}: held-out action RMSE", f"Difference from {baseline}; lower is better"
        score_axes.set_ylim(len(variants) - 0.4, -0.6)
        score_axes.set_yticks(range(len(variants)), list(variants))
        for axes, title in zip((score_axes, difference_axes), titles, strict=True):
            axes.set_title(title, loc="left", parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelbottom=True)
            axes.locator_params("x", nbins=6)
            axes.grid(axis="x", alpha=0.2)
    unit = "scenes" if has_suites else "episodes"
    figure.supxlabel(f"Bars are 95% intervals over seeds and {unit}. Ticks are single seeds.", fontsize=9)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)


def _draw_scores(
    score_axes: Axes, difference_axes: Axes, row: int, value: float, scores: Scores | ErrorScores, factor: int
) -> None:
    def draw_interval(axes: Axes, center: float, interval: Interval, color: str) -> None:
        axes.plot([factor * bound for bound in interval], [row, row], color=color, linewidth=2)
        axes.plot(factor * center, row, "o", color=color, clip_on=False)

    draw_interval(score_axes, value, scores["interval"], CHUNK_COLOR)
    seed_values = [factor * seed_value for seed_value in scores["by_seed"].values()]
    score_axes.plot(seed_values, [row + 0.25] * len(seed_values), "|", color=GRAY, clip_on=False)
    if scores["difference"] is not None and scores["difference_interval"]:
        draw_interval(difference_axes, scores["difference"], scores["difference_interval"], REFERENCE_COLOR)
