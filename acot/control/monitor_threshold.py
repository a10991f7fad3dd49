"""Decides whether a stored monitor calibration applies to a policy's current settings."""

import re
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from acot.checkpoints.manifest import Manifest, read_manifest
from acot.control.chunk_executor import get_replan_interval
from acot.monitoring.calibration import (
    CALIBRATION_FILE,
    FORMAT_VERSION,
    Calibration,
    read_calibration,
    write_calibration,
)
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, ScoreConditions, ThresholdWarning

# The suites that had their own replan interval while calibrations were in format 1
FORMAT_1_SUITES = re.compile(r"libero(_(spatial|object|goal|10|plus))?|metaworld_mt10")
FORMAT_1_REPLAN_INTERVAL = 5


class LoadedPolicy(Protocol):
    directory: Path
    manifest: Manifest
    precision: str
    flow_steps: int


def get_score_conditions(
    manifest: Manifest, precision: str, flow_steps: int, replan_every: int | None = None
) -> ScoreConditions:
    """`replan_every` is the number of steps between plans. None is half a chunk."""
    horizon = manifest.codec.model.action_horizon
    replan_interval = min(horizon, replan_every or get_replan_interval(horizon))
    return ScoreConditions(
        manifest.compute_weights_id(), precision, flow_steps, replan_interval, MONITOR_SAMPLE_COUNT
    )


def resolve_threshold(policy: LoadedPolicy, replan_every: int | None) -> tuple[float | None, ScoreConditions]:
    """Return the threshold, or None if no calibration applies, and the conditions of `policy`'s scores."""
    conditions = get_score_conditions(policy.manifest, policy.precision, policy.flow_steps, replan_every)
    calibration = _read_matching_calibration(policy.directory, policy.manifest, conditions)
    return calibration.threshold if calibration else None, conditions


def export_calibration(source_directory: Path, export_directory: Path) -> Calibration | None:
    """Copy the source's calibration, if it was made in the export's precision and flow steps.

    The caller has verified that the export plans as the source does under those settings.
    """
    source, exported = read_manifest(source_directory), read_manifest(export_directory)
    if not (calibration := read_calibration(source_directory)):
        return None
    assert exported.export
    settings = exported.export.precision, exported.codec.model.flow_steps
    replan_interval = _get_stored_conditions(calibration, source, settings[0]).replan_interval
    required = get_score_conditions(source, *settings, replan_interval)
    if not _read_matching_calibration(source_directory, source, required, "Calibrate the export"):
        return None
    conditions = get_score_conditions(exported, *settings, replan_interval)
    calibration = calibration.model_copy(update={"format_version": FORMAT_VERSION, "conditions": conditions})
    write_calibration(export_directory, calibration)
    return calibration


def _read_matching_calibration(
    directory: Path,
    manifest: Manifest,
    conditions: ScoreConditions,
    hint: str = "Use the calibrated settings, or run `acot eval --calibrate` with the current ones",
) -> Calibration | None:
    """Warn and return None if the calibration was made under different `conditions`."""
    if not (calibration := read_calibration(directory)):
        return None
    expected = asdict(_get_stored_conditions(calibration, manifest, conditions.precision))
    mismatches = [
        f"{name.replace('_', ' ')} {expected[name]}, not {value}"
        for name, value in asdict(conditions).items()
        if value != expected[name]
    ]
    if not mismatches:
        return calibration
    warnings.warn(
        f"{directory / CALIBRATION_FILE}: the threshold was calibrated for {'; '.join(mismatches)}, "
        f"so the monitor raises no alarms. {hint}.",
        ThresholdWarning,
        stacklevel=1,
    )
    return None


def _get_stored_conditions(calibration: Calibration, manifest: Manifest, precision: str) -> ScoreConditions:
    """Format 1 stores no conditions, so assume the checkpoint's defaults. `precision` is the current one."""
    if calibration.conditions:
        return calibration.conditions
    model_config = manifest.codec.model
    # For a pretrained backbone, `auto` is float32 or bfloat16, depending on the device.
    is_bfloat16 = precision == "bfloat16" and model_config.backbone_spec.is_pretrained
    default_precision = "bfloat16" if is_bfloat16 else "float32"
    replan_every = FORMAT_1_REPLAN_INTERVAL if FORMAT_1_SUITES.fullmatch(calibration.source) else None
    return get_score_conditions(manifest, default_precision, model_config.flow_steps, replan_every)
