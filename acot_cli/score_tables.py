"""The tables of scores that `acot info` and `acot compare` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from acot_cli.tables import format_table

VALIDATION_LABELS = {
    "loss": "held-out loss",
    "action_rmse": "action RMSE",
    "reference_rmse": "reference RMSE",
}
SPLIT_LABELS = {True: "held out", False: "training data", None: "may be training data"}


def format_path(path: str | Path) -> str:
    """Relative to the working directory if it is inside it. A URI is unchanged."""
    return str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)


def format_validation_columns(validations: Sequence[Mapping[str, float]]) -> list[list[str]]:
    """A header, and one row for each checkpoint's validation metrics."""
    rows = list(map(_format_validation, validations))
    labels = list(dict.fromkeys(label for row in rows for label in row))
    return [labels, *([row.get(label, "-") for label in labels] for row in rows)]


def format_evaluation_table(evaluations: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Each item is a run's name, or "" if there is only one run, and a serialized evaluation."""
    # The validation columns already show the scores from training.
    evaluations = [(name, item) for name, item in evaluations if item.get("split") != "validation"]
    varying_keys = [
        key for key in ("precision", "flow_steps") if len({item[key] for _, item in evaluations} - {None}) > 1
    ]
    rows = [
        [
            "  " + ", ".join(filter(None, [name, evaluation["step"] and f"step {evaluation['step']:,}"])),
            _format_conditions(evaluation, ["embodiment", "actions_per_chunk", *varying_keys]),
            _format_score(evaluation),
            format_path(evaluation["report"]),
        ]
        for name, evaluation in evaluations
    ]
    return format_table([["Evaluation", "on", "score", "report"], *rows], range(4)) if rows else ""


def _format_validation(validation: Mapping[str, float]) -> dict[str, str]:
    """The cells by column label."""
    cells = {
        VALIDATION_LABELS.get(key, key): f"{value:.4g}"
        for key, value in validation.items()
        if key not in ("success_rate", "success_count", "episode_count")
    }
    if "success_rate" in validation:
        counts = int(validation["success_count"]), int(validation["episode_count"])
        cells["validation success"] = _format_success_rate(*counts)
    return cells


def _format_conditions(evaluation: Mapping[str, Any], keys: Sequence[str]) -> str:
    if "suite" in evaluation:
        source = "{suite}, seed {seed}".format_map(evaluation)
    else:
        source = f"{format_path(evaluation['data'])} ({SPLIT_LABELS[evaluation['held_out']]})"
    templates = {
        "embodiment": "#{}",
        "actions_per_chunk": "{} per chunk",
        "precision": "{}",
        "flow_steps": "{} flow steps",
    }
    return ", ".join(
        [source, *(templates[key].format(evaluation[key]) for key in keys if evaluation.get(key))]
    )


def _format_score(evaluation: Mapping[str, Any]) -> str:
    if "suite" in evaluation:
        return _format_success_rate(evaluation["successes"], evaluation["episodes"])
    noun = "episode" if evaluation["episodes"] == 1 else "episodes"
    return f"RMSE {evaluation['action_rmse']:.4g} in {evaluation['episodes']:,} {noun}"


def _format_success_rate(success_count: int, episode_count: int) -> str:
    from acot.evaluation.intervals import compute_wilson_interval  # Deferred: importing acot imports NumPy.

    low, high = compute_wilson_interval(success_count, episode_count)
    return f"{success_count} of {episode_count}, {success_count / episode_count:.1%} [{low:.1%}, {high:.1%}]"
