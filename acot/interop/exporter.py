"""Exports a policy for deployment, and verifies the export's plans against the source checkpoint's."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from acot.checkpoints.lazy_weights import LazyWeights
from acot.checkpoints.manifest import (
    MODEL_KIND,
    ONNX_GRAPH_FILE,
    ONNX_WEIGHTS_FILE,
    ExportInfo,
    Manifest,
    compute_checksum,
    find_checkpoint,
    read_manifest,
    write_manifest,
)
from acot.checkpoints.selection import select_embodiment, split_embodiment_name
from acot.checkpoints.tensor_io import convert_weights, open_policy_weights, write_tensors
from acot.control.monitor_threshold import export_calibration
from acot.errors import AcotError, CheckpointError, ConfigError, import_extra
from acot.inference.onnx_sampler import import_runtime
from acot.interop.export_verification import compute_plan_differences, make_synthetic_batches, plan_batches
from acot.interop.model_card import MODEL_CARD_FILE, render_model_card
from acot.policies.network_policy import load_policy, validate_flow_steps
from acot.serving.address import is_server_address
from acot.types import Plan, ProgressCallback, ignore_progress
from acot.utils.hub import publish_repository, validate_new_repository
from acot.utils.output_directory import validate_output_directory, write_directory_atomically

# Both limits are in normalized action units.
MAX_DIFFERENCE = 1e-3  # Maximum difference from the source in the export's precision. It detects bugs.
MAX_FLOAT32_ERROR = 0.1  # RMS difference from the source in float32. It measures the quantization error.


@dataclass(frozen=True)
class ExportResult:
    manifest: Manifest
    files: list[Path]
    parameter_count: int
    max_difference: float
    float32_error: float
    is_calibrated: bool


def export_policy(
    name: str,
    output_directory: Path,
    export: ExportInfo,
    *,
    flow_steps: int | None = None,
    push: str | None = None,
    public: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> ExportResult:
    """Export the checkpoint `name`. `push` is a new repository to upload to, as hf://owner/name."""
    _validate_export(name, export)
    validate_flow_steps(flow_steps)
    validate_output_directory(output_directory)
    if push is not None:
        validate_new_repository(push)
    source_name, embodiment_name = split_embodiment_name(name)
    source_directory = find_checkpoint(source_name)
    stored = read_manifest(source_directory)
    source = stored if embodiment_name is None else select_embodiment(stored, embodiment_name, source_name)
    weights = open_policy_weights(source_directory, source)
    model_config = source.codec.model.model_copy(
        update={"flow_steps": flow_steps or source.codec.model.flow_steps}
    )
    manifest = source.model_copy(
        update={"codec": replace(source.codec, model=model_config), "export": export}
    )

    parameter_count = sum(math.prod(weight.shape) for weight in weights.values())
    with write_directory_atomically(output_directory) as temporary_directory:
        write_weights = _write_onnx if manifest.is_onnx else _write_safetensors
        checksums = write_weights(temporary_directory, manifest, weights, progress)
        write_manifest(temporary_directory, manifest, checksums)
        exported = read_manifest(temporary_directory)
        selected = [select_embodiment(exported, entry.name, name) for entry in exported.embodiments]
        results = [
            _verify_export(source_directory, temporary_directory, entry, progress)
            for entry in selected or [manifest]
        ]
        max_difference, float32_error = map(max, zip(*results, strict=True))
        calibration = None
        if source.embodiment_name == stored.embodiment_name:  # `export_calibration` assumes the first one.
            calibration = export_calibration(source_directory, temporary_directory)
        location = push or "path/to/this/directory"
        model_card = render_model_card(manifest, calibration, parameter_count, float32_error, location)
        (temporary_directory / MODEL_CARD_FILE).write_text(model_card, encoding="utf-8")
        files = sorted(output_directory / file.name for file in temporary_directory.iterdir())
    if push is not None:
        try:
            publish_repository(push, files, private=not public)
        except AcotError as error:
            raise AcotError(
                f"{error}\nThe export in {output_directory} is complete. Upload it with `hf upload`."
            ) from None
    return ExportResult(
        manifest, files, parameter_count, max_difference, float32_error, calibration is not None
    )


def _validate_export(name: str, export: ExportInfo) -> None:
    if is_server_address(name):
        raise ConfigError("A server does not send its weights. Export from the checkpoint directory.")
    if export.format == "onnx":
        if export.precision != "float32":
            raise ConfigError(
                f"--format onnx supports only float32. For {export.precision}, use --format safetensors."
            )
        import_runtime()
        import_extra("onnxscript", "onnx", "An ONNX export")


def _write_safetensors(
    directory: Path, manifest: Manifest, weights: LazyWeights, progress: ProgressCallback
) -> dict[str, int]:
    assert manifest.export
    return write_tensors(
        directory, MODEL_KIND, convert_weights(manifest.export.precision, manifest.codec, weights)
    )


def _write_onnx(
    directory: Path, manifest: Manifest, weights: LazyWeights, progress: ProgressCallback
) -> dict[str, int]:
    from acot.interop.onnx_graph import write_graph
    from acot.interop.onnx_tracing import trace_network

    progress("Tracing", 0, 1, "")
    model = trace_network(manifest.codec)
    progress("Tracing", 1, 1, "")
    write_graph(directory, model, weights)
    return {name: compute_checksum(directory / name) for name in (ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE)}


def _verify_export(
    source_directory: Path, export_directory: Path, manifest: Manifest, progress: ProgressCallback
) -> tuple[float, float]:
    """Return the maximum difference and the float32 error. Only one policy is in memory at a time."""
    assert manifest.export
    codec, precision, batches = manifest.codec, manifest.export.precision, make_synthetic_batches(manifest)
    variants: list[tuple[Path, str]] = [(source_directory, "float32")]
    if precision != "float32":
        variants.append((source_directory, precision))
    variants.append((export_directory, "auto"))
    plans: list[list[Plan]] = []
    for directory, load_precision in variants:
        progress("Comparing", len(plans), len(variants), "")
        flow_steps = codec.model.flow_steps if directory == source_directory else None
        load = partial(load_policy, str(directory), embodiment=manifest.embodiment_name)
        plans.append(plan_batches(load("cpu", load_precision, flow_steps), batches))
        if len(plans) == 1 and not np.isfinite(compute_plan_differences(codec, plans[0], plans[0])).all():
            raise CheckpointError(
                f"{source_directory}: its plans are not finite. Export an earlier step (RUN@STEP)."
            )
    progress("Comparing", len(variants), len(variants), "")
    max_difference = float(compute_plan_differences(codec, plans[-2], plans[-1]).max())
    float32_error = float(np.sqrt(np.square(compute_plan_differences(codec, plans[0], plans[-1])).mean()))
    if not max_difference <= MAX_DIFFERENCE:  # Also true for NaN
        raise CheckpointError(
            f"The export's plans differ from those of {source_directory} by up to {max_difference:.2g} in "
            f"normalized action units (limit {MAX_DIFFERENCE}). Nothing was written. "
            "Try another --format or --precision."
        )
    if not float32_error <= MAX_FLOAT32_ERROR:
        raise CheckpointError(
            f"In {precision}, the plans of {source_directory} have an RMS error of {float32_error:.2g} in "
            f"normalized action units (limit {MAX_FLOAT32_ERROR}). Nothing was written. "
            "Choose a higher --precision."
        )
    return max_difference, float32_error
