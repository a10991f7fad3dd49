"""acot info"""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from acot_cli.options import CHECKPOINT_HELP
from acot_cli.output import JsonFlag, print_result
from acot_cli.score_tables import format_evaluation_table, format_path, format_validation_columns
from acot_cli.tables import format_table

if TYPE_CHECKING:
    from acot.experiments.run_info import AncestorInfo, CheckpointInfo, RunInfo

MAX_SETTING_LENGTH = 60


def show_info(
    name: Annotated[str, typer.Argument(metavar="RUN", help=CHECKPOINT_HELP)], as_json: JsonFlag = False
) -> None:
    """List a run's checkpoints, scores, data and lineage.

    It also describes a single checkpoint, an export or an import, and reads no weights.
    """
    from acot.experiments.run_info import describe_run

    info = describe_run(name)
    paragraphs = [
        _format_header(info),
        _format_checkpoints(info),
        format_evaluation_table([("", evaluation) for evaluation in info.evaluations]),
        _format_data(info),
        _format_lineage(info),
        _format_history(info),
    ]
    print_result(asdict(info), "\n\n".join(filter(None, paragraphs)), as_json)


def _format_header(info: RunInfo) -> str:
    details = (
        [f"step {info.step:,}" + (f" of {info.steps:,}" if info.steps else "")]
        if info.step or info.steps
        else []
    )
    rows = [[info.type.capitalize(), ", ".join([str(info.path), *details, *(info.export or {}).values()])]]
    if model := info.model:
        reasoners = (
            " and ".join(["EAR"] * model["ear"] + ["IAR"] * (model["iar"] != "none")) or "no reasoners"
        )
        chunk = f"{model['action_horizon']} actions per chunk, {model['flow_steps']} flow steps"
        rows.append(["Model", f"{model['backbone']} with {reasoners}, {chunk}"])
    for embodiment in info.embodiments:
        label = f"#{embodiment['name']}" if len(info.embodiments) > 1 else "Robot"
        parts = [embodiment["robot"] or "unnamed", embodiment["fps"] and f"{embodiment['fps']:g} Hz"]
        parts.append("{state_dim} state and {action_dim} action dimensions".format_map(embodiment))
        rows.append([label, f"{', '.join(filter(None, parts))}; cameras: {', '.join(embodiment['cameras'])}"])
    return format_table(rows, (0, 1))


def _format_checkpoints(info: RunInfo) -> str:
    header, *scores = format_validation_columns([checkpoint.validation for checkpoint in info.checkpoints])
    rows = [
        [f"  step {checkpoint.step:,}", *cells, f"{checkpoint.bytes / 1e6:,.1f}", _format_flags(checkpoint)]
        for checkpoint, cells in zip(info.checkpoints, scores, strict=True)
    ]
    table = format_table([["Checkpoint", *header, "MB", ""], *rows], (0, len(header) + 2))
    return "\n".join([table if rows else "There is no readable checkpoint.", *info.corrupt_checkpoints])


def _format_flags(checkpoint: CheckpointInfo) -> str:
    return ", ".join(flag for flag in ("best", "resumable", "calibrated") if getattr(checkpoint, flag))


def _format_data(info: RunInfo) -> str:
    rows = [
        [
            f"  {format_path(dataset.path) if dataset.path else '(path not stored)'}",
            dataset.layout,
            f"{dataset.trained_on:,}",
            f"{dataset.held_out:,}",
            ", ".join(_format_setting(*item) for item in dataset.settings.items()),
        ]
        for dataset in info.data
    ]
    header = ["Data", "layout", "training episodes", "held out", "settings"]
    return format_table([header, *rows], (0, 1, 4)) if rows else ""


def _format_setting(key: str, value: object) -> str:
    text = f"{key} = {json.dumps(value, ensure_ascii=False)}"
    return text if len(text) <= MAX_SETTING_LENGTH else f"{text[: MAX_SETTING_LENGTH - 3]}..."


def _format_lineage(info: RunInfo) -> str:
    lines = list(map(_format_ancestor, info.lineage))
    if info.inherited_episodes:
        lines.append(f"Its ancestors were trained on {info.inherited_episodes:,} episodes.")
    if info.model and not info.training_data_known:
        lines.append("Some or all of the episodes that these weights were trained on are unknown.")
    return "\n  ".join(["Lineage", *(lines or ["No parent checkpoint is recorded."])])


def _format_history(info: RunInfo) -> str:
    rows = [
        [launch["step"], f"{launch['time']}, acot {launch['version']}: {shlex.join(launch['command'])}"]
        for launch in info.launches
    ]
    for change in info.changes:
        previous_value, value = (json.dumps(change[key]) for key in ("previous_value", "value"))
        rows.append([change["step"], f"{change['key']} changed from {previous_value} to {value}"])
    rows = [[f"  step {step:,}", text] for step, text in sorted(rows, key=lambda row: row[0])]
    return format_table([["History", ""], *rows], (0, 1)) if rows else ""


def _format_ancestor(ancestor: AncestorInfo) -> str:
    parts = [format_path(ancestor.path)] if ancestor.path else []
    parts += [f"step {ancestor.step:,}"] if ancestor.step else []
    parts += [f"checksum {ancestor.checksum}"] if ancestor.checksum else []
    return f"Fine-tuned from {', '.join(parts)}"
