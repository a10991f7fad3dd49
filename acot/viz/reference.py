"""`acot viz-ref`: collect the plans along an episode, and write them as an HTML page or a PNG figure."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from acot.codec.codec import compute_target_offsets
from acot.config import ModelConfig
from acot.control.chunk_executor import get_replan_interval
from acot.data.episode_file import read_plans, read_provenance
from acot.errors import DatasetError
from acot.evaluation.dataset import EvaluationDataset
from acot.policies.network_policy import NetworkPolicy
from acot.robots.base import Profile
from acot.types import Plan, ProgressCallback, Request, ignore_progress
from acot.utils.filesystem import validate_output_file
from acot.viz.episode_trace import MAX_SAMPLE_COUNT, EpisodeTrace, build_trace
from acot.viz.figure import write_figure
from acot.viz.frame_buffers import KeyframeBuffer, VideoBuffer
from acot.viz.page import MAX_PAGE_FRAMES, write_page
from acot.viz.trajectories import load_profile_arms

BATCH_SIZE = 4  # Small, because each request has full-size images and several samples


def validate_output_path(file: Path) -> None:
    validate_output_file(file, ".html", ".png")


def visualize_episode(
    policy: NetworkPolicy,
    evaluation_dataset: EvaluationDataset,
    index: int,
    file: Path,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    profile: Profile | None = None,
) -> EpisodeTrace:
    """Use the recorded plans of a rollout. For a demonstration, run the policy on its observations."""
    validate_output_path(file)
    arms = load_profile_arms(profile, policy.embodiment) if profile else ()
    episode = evaluation_dataset.read_episode(index)
    dataset, model_config = evaluation_dataset.dataset, policy.codec.model
    is_html = file.suffix.lower() == ".html"
    if is_html and len(episode) > MAX_PAGE_FRAMES:
        raise DatasetError(
            f"{episode.name}: it has {len(episode):,} frames, and the limit for a page is "
            f"{MAX_PAGE_FRAMES:,}. Write a figure with -o reference.png."
        )
    plans = read_plans(dataset.list_files(index)[0]) if dataset.layout == "aloha by acot" else {}
    if (source_frames := dataset.get_source_frames(index)) is not None:  # Plans are keyed by stored frame.
        plans = {
            frame: plans[stored] for frame, stored in enumerate(source_frames.tolist()) if stored in plans
        }
    monitor, notes = policy.monitor(), []
    if is_recorded := bool(plans):
        _validate_plan_shapes(plans, episode.name, policy.embodiment.action_dim)
        plan_frames, caption = range(0), "the plans were recorded during this run."
        conditions = read_provenance(dataset.list_files(index)[0]).get("score_conditions")  # Since acot 0.4
        has_other_conditions = conditions and monitor.conditions and conditions != asdict(monitor.conditions)
        if has_other_conditions or not _matches_model(model_config, next(iter(plans.values()))):
            monitor.threshold = None
            notes.append(
                "These plans come from another checkpoint, precision or number of flow steps, "
                "so the threshold does not apply."
            )
    else:
        evaluation_dataset.filter_tokenizable_episodes([index])
        plan_frames = range(0, len(episode), get_replan_interval(model_config.action_horizon))
        phrases = {True: "was not trained", False: "was trained", None: "may have been trained"}
        training_status = phrases[evaluation_dataset.is_held_out(index)]
        caption = (
            f"the policy {training_status} on this episode. Each plan starts from the recorded observation."
        )

    # Decoding is slow, so one pass serves both the policy and the image buffer.
    image_buffer = VideoBuffer(len(episode)) if is_html else KeyframeBuffer(len(episode))
    pending_requests: dict[int, Request] = {}
    for frame, observation in evaluation_dataset.iter_observations(index, range(len(episode))):
        if frame in image_buffer.frames:
            image_buffer.add(frame, observation.images)
        if frame in plan_frames:
            pending_requests[frame] = Request(observation, seed + frame, MAX_SAMPLE_COUNT)
            if len(pending_requests) == BATCH_SIZE or frame == plan_frames[-1]:
                plans |= dict(
                    zip(pending_requests, policy.plan_batch(list(pending_requests.values())), strict=True)
                )
                pending_requests = {}
        progress("Reading" if is_recorded else "Planning", frame + 1, len(episode), "")

    valid_plans = {
        frame: plan for frame, plan in plans.items() if 0 <= frame < len(episode) and _is_finite(plan)
    }
    if not valid_plans:
        raise DatasetError(f"{episode.name}: no plan within the episode has finite values to draw.")
    if skipped_count := len(plans) - len(valid_plans):
        notes.append(
            f"Plans skipped because they are not finite or are outside the episode: {skipped_count}."
        )
    caption = f"{episode.name}: {caption}"
    trace = build_trace(
        policy.embodiment,
        episode,
        valid_plans,
        monitor,
        is_recorded=is_recorded,
        caption=caption,
        notes=notes,
    )
    trace = replace(trace, arms=arms)
    if isinstance(image_buffer, VideoBuffer):
        write_page(trace, image_buffer, file)
    else:
        write_figure(trace, image_buffer, file)
    return trace


def _matches_model(model_config: ModelConfig, plan: Plan) -> bool:
    actual_steps = [] if plan.reference_steps is None else plan.reference_steps.tolist()
    expected_steps = compute_target_offsets(model_config, "reference").tolist() if model_config.ear else []
    return actual_steps == expected_steps and len(plan.action_steps) == model_config.action_horizon


def _is_finite(plan: Plan) -> bool:
    arrays = (plan.action_samples, plan.reference_samples)
    return all(np.isfinite(array).all() for array in arrays if array is not None)


def _validate_plan_shapes(plans: Mapping[int, Plan], episode_name: str, action_dim: int) -> None:
    first_plan = next(iter(plans.values()))
    for frame, plan in plans.items():
        sample_shape = np.shape(plan.action_samples)[:1]
        for samples, steps in (
            (plan.action_samples, first_plan.action_steps),
            (plan.reference_samples, first_plan.reference_steps),
        ):
            expected_shape = () if steps is None else (*sample_shape, len(steps), action_dim)
            actual_shape = () if samples is None else samples.shape
            if actual_shape != expected_shape or 0 in actual_shape:
                raise DatasetError(
                    f"{episode_name}: the plan at frame {frame} has the shape {actual_shape}, "
                    f"expected {expected_shape}. Use the rollout's checkpoint and its unmodified file."
                )
