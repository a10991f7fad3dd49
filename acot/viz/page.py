"""The player: an HTML page with an episode's video, actions and plans. web/ has the source."""

import base64
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from acot.viz.episode_trace import EpisodeTrace, Predictions
from acot.viz.frame_buffers import VIDEO_FPS, VideoBuffer
from acot.viz.html_file import write_html
from acot.viz.recording import Recording
from acot.viz.trajectories import Workspace, infer_workspace

MAX_PAGE_FRAMES = 20_000
MAX_ARRAY_BYTES = 8_000_000  # In base64. With the video in base64, the total is under 24 MB.
BYTES_PER_VALUE = 2 * 4 / 3  # 16 bits in base64
MAX_QUANTIZED_VALUE = 2**16 - 1
SCRIPTS = ("episode_trace", "plot", "action_charts", "timeline", "workspace", "cameras", "player")


def write_page(recording: Recording, video: VideoBuffer, file: Path) -> None:
    document, encoded_video = _serialize_recording(recording, video), base64.b64encode(video.finish_video())
    write_html(file, "page", SCRIPTS, recording.episode.name, document, video=encoded_video.decode())


def _serialize_recording(recording: Recording, video: VideoBuffer) -> dict[str, Any]:
    """The JSON document that web/episode_trace.js reads."""
    embodiment = recording.embodiment
    workspace = infer_workspace(embodiment, recording.episode, recording.arms)
    notes = list(recording.notes)
    plans = _serialize_plans(recording, workspace, notes) if isinstance(recording, EpisodeTrace) else {}
    if video.stride > 1 and video.camera_sizes:
        notes.append(f"To limit the page size, one image in {video.stride} is included.")
    measured = {index: _quantize_array(state[:, None]) for index, state in recording.measured_states.items()}
    return {
        "caption": recording.caption,
        "notes": notes,
        "problems": list(map(asdict, recording.problems)),
        "fps": embodiment.fps,
        "instructionChanges": recording.instruction_changes,
        "dimensions": [
            {
                "name": action.name,
                "unit": action.unit,
                "limits": recording.axis_ranges[index].tolist(),
                "measured": measured.get(index),
            }
            for index, action in enumerate(embodiment.actions)
        ],
        "executed": _quantize_array(recording.episode.action),
        "workspace": workspace and _serialize_workspace(workspace),
        "cameras": [{"name": name, "size": size} for name, size in video.camera_sizes.items()],
        "video": {"stride": video.stride, "fps": VIDEO_FPS},
        **plans,
    }


def _serialize_plans(trace: EpisodeTrace, workspace: Workspace | None, notes: list[str]) -> dict[str, Any]:
    """Appends to `notes` if the plans are subsampled."""
    plan_indices, stride = _select_embedded_plans(trace, workspace)
    if stride > 1:
        notes.append(f"To limit the page size, one plan in {stride} is drawn. The timeline has all plans.")

    def serialize_predictions(predictions: Predictions) -> dict[str, Any]:
        samples = predictions.samples[
            plan_indices, : None if predictions is trace.long_horizon_predictions else 1
        ]
        plans = list(zip(trace.plan_frames[plan_indices], samples, strict=True))
        paths = [
            [end_effector.compute_paths(frame, predictions.steps, actions) for frame, actions in plans]
            for end_effector in (workspace.end_effectors if workspace else ())
        ]
        return {
            "steps": predictions.steps.tolist(),
            "samples": _quantize_array(samples),
            "paths": list(map(_quantize_array, paths)),
            "errors": _round_values(predictions.errors),
        }

    modified_bits = np.packbits(trace.modified_mask, bitorder="little")
    return {
        "isRecorded": trace.is_recorded,
        "actionStd": trace.action_std.tolist(),
        "modifiedMask": base64.b64encode(modified_bits.tobytes()).decode(),
        "planFrames": trace.plan_frames.tolist(),
        "embeddedPlans": plan_indices.tolist(),
        "prefixLengths": trace.prefix_lengths[plan_indices].tolist(),
        "worstPlans": trace.worst_plan_indices,
        "chunks": serialize_predictions(trace.chunks),
        "references": trace.references and serialize_predictions(trace.references),
        "peakErrors": _quantize_array(trace.long_horizon_predictions.peak_errors[plan_indices]),
        "peakSteps": _quantize_array(trace.long_horizon_predictions.peak_steps[plan_indices]),
        "scores": _round_values(trace.scores),
        "threshold": trace.threshold,
        "alarms": trace.alarms.astype(int).tolist(),
    }


def _serialize_workspace(workspace: Workspace) -> dict[str, Any]:
    link_positions = workspace.link_positions
    return {
        "unit": workspace.unit,
        "note": workspace.note,
        "executedPaths": [
            _quantize_array(end_effector.executed_path) for end_effector in workspace.end_effectors
        ],
        "linkPositions": None if link_positions is None else _quantize_array(link_positions),
    }


def _select_embedded_plans(trace: EpisodeTrace, workspace: Workspace | None) -> tuple[np.ndarray, int]:
    """Return the indices of the plans that fit MAX_ARRAY_BYTES, including the worst ones, and the stride."""
    width = trace.embodiment.action_dim + (3 * len(workspace.end_effectors) if workspace else 0)
    episode_value_count = len(trace.episode) * (width + len(trace.measured_states))
    if workspace and workspace.link_positions is not None:
        episode_value_count += workspace.link_positions.size
    plan_value_count = width * math.prod(trace.long_horizon_predictions.samples.shape[1:3])
    plan_value_count += 2 * trace.embodiment.action_dim  # The peak errors and their steps
    if trace.references:
        plan_value_count += width * len(trace.chunks.steps)
    capacity = max(MAX_ARRAY_BYTES / BYTES_PER_VALUE - episode_value_count, plan_value_count)
    stride = math.ceil(len(trace.plan_frames) * plan_value_count / capacity)
    return np.union1d(np.arange(0, len(trace.plan_frames), stride), trace.worst_plan_indices), stride


def _quantize_array(values: np.ndarray | list[np.ndarray]) -> dict[str, Any]:
    """Quantize to uint16, with one offset and scale per index of the last axis."""
    table = np.reshape(values, (-1, np.shape(values)[-1])).astype(np.float64)
    offset, scale = table.min(0), np.ptp(table, axis=0) / MAX_QUANTIZED_VALUE
    quantized = np.rint((table - offset) / np.where(scale > 0, scale, 1)).astype("<u2")
    encoded = base64.b64encode(quantized.tobytes()).decode()
    return {
        "shape": np.shape(values),
        "offset": offset.tolist(),
        "scale": scale.tolist(),
        "quantized": encoded,
    }


def _round_values(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
