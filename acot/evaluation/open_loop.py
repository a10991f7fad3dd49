"""Open-loop error of a policy's plans against recorded actions, in the robot's units."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from acot.codec.rotations import Rotations, align_to_centers
from acot.data.frames import FrameTable
from acot.data.validation import EpisodeSummary
from acot.errors import AcotError
from acot.evaluation.config import validate_actions_per_chunk
from acot.evaluation.dataset import EvaluationDataset
from acot.evaluation.reference_controls import MismatchedReferences, describe_reference_usage
from acot.types import Embodiment, Plan, Policy, ProgressCallback, Request, ignore_progress

BATCH_SIZE = 64
BASELINES = ("mean action", "holding still")


@dataclass(frozen=True)
class DimensionMetrics:
    name: str
    unit: str
    action_rmse: float
    baseline_rmse: float


@dataclass(frozen=True)
class LookAheadMetrics:
    """The error of one timestep of the reference."""

    step: int
    seconds: float | None
    frames: int
    reference_rmse: float
    baseline_rmse: float


@dataclass(frozen=True)
class EpisodeMetrics:
    """The action error of one episode."""

    name: str
    fingerprint: str  # Equal only for equal states and actions, which a paired comparison requires
    frames: int
    action_rmse: float
    baseline_rmse: float
    worst_dimension: str  # The largest contribution to `action_rmse`
    worst_frame: int  # The frame whose chunk has the highest RMSE


@dataclass(frozen=True)
class OpenLoopMetrics:
    """The field names are --json keys. Without an EAR, those about the reference are None or empty."""

    episodes: int
    frames: int
    action_rmse: float  # With the sampled reference, as in deployment
    reference_rmse: float | None
    oracle_action_rmse: float | None  # With the ground-truth reference
    other_action_rmse: float | None  # With the ground-truth reference of a different frame
    reversed_action_rmse: float | None  # With the ground-truth reference reversed in time
    other_reference: str | None  # The source of that mismatched reference
    exposure_gap: float | None  # action_rmse - oracle_action_rmse
    reading: list[str]  # The --json key for an interpretation of the values above, in sentences
    look_ahead: list[LookAheadMetrics]
    baseline_rmse: float
    baseline: str  # The better of BASELINES
    dimensions: list[DimensionMetrics]
    actions_per_chunk: int  # The number of leading actions that were scored in each chunk
    by_episode: list[EpisodeMetrics]  # Highest `action_rmse` first


class _SquaredErrors:
    """Accumulates a predictor's squared errors. Timesteps past the end of an episode are masked."""

    def __init__(self, rotations: Rotations) -> None:
        self.rotations = rotations
        self.sums: Any = 0.0  # [T, A]
        self.counts: Any = 0  # [T]
        self.steps: list[int] = []
        self.frame_sums: list[np.ndarray] = []  # [B, A] per batch
        self.frame_counts: list[np.ndarray] = []  # [B] per batch

    def add(
        self, predicted: np.ndarray, frames: FrameTable, frame_indices: np.ndarray, steps: np.ndarray
    ) -> None:
        target_indices = frames.get_future_frames(frame_indices, steps)
        valid_mask = target_indices == frame_indices[:, None] + steps
        targets = frames.action[target_indices]
        predicted = self.rotations.align_actions(predicted, targets)
        squared_errors = np.square(predicted - targets, dtype=float) * valid_mask[..., None]
        self.sums += squared_errors.sum(0)
        self.counts += valid_mask.sum(0)
        self.frame_sums.append(squared_errors.sum(1))
        self.frame_counts.append(valid_mask.sum(1))
        self.steps = steps.tolist()

    def compute_rmse(
        self, timestep: int | slice = slice(None), dimension: int | slice = slice(None)
    ) -> float:
        return float((self.sums[timestep, dimension].mean() / self.counts[timestep].mean()) ** 0.5)

    def split_by_episode(self, frames: FrameTable) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each episode's sums [frames, A] and timestep counts [frames]."""
        sums, counts = (
            np.split(np.concatenate(batches), frames.episode_offsets[1:-1])
            for batches in (self.frame_sums, self.frame_counts)
        )
        return list(zip(sums, counts, strict=True))


def compute_open_loop_metrics(
    policy: Policy,
    data: EvaluationDataset,
    indices: Sequence[int],
    seed: int,
    progress: ProgressCallback = ignore_progress,
    actions_per_chunk: int | None = None,
) -> OpenLoopMetrics:
    """Plan at every frame of the episodes `indices`, and compare each plan with the recorded actions."""
    frames = FrameTable.from_episodes([data.read_episode(index) for index in indices])
    episode_actions = np.split(frames.action, frames.episode_offsets[1:-1])
    rotations = data.find_rotations(episode_actions)
    frame_count, rng = len(frames.action), np.random.default_rng(seed)
    requests = (
        Request(observation, int(rng.integers(2**63)))
        for index in indices
        for _, observation in data.iter_observations(index, range(frame_count))
    )
    mismatched = MismatchedReferences(data, indices, frames, seed)
    mean_action = align_to_centers(frames.action, rotations.actions).mean(0, float)
    errors: dict[str, _SquaredErrors] = defaultdict(lambda: _SquaredErrors(rotations))
    for start in range(0, frame_count, BATCH_SIZE):
        batch = list(islice(requests, BATCH_SIZE))
        frame_indices = np.arange(start, start + len(batch))
        predictions = _generate_predictions(
            policy, batch, frames, frame_indices, mean_action, mismatched, actions_per_chunk
        )
        for name, predicted, steps in predictions:
            errors[name].add(predicted, frames, frame_indices, steps)
        progress("Evaluating", start + len(batch), frame_count, "")

    rmse = {name: accumulator.compute_rmse() for name, accumulator in errors.items()}
    baseline, has_reference = min(BASELINES, key=rmse.__getitem__), "reference" in rmse
    interpretation = []
    if has_reference:
        interpretation = describe_reference_usage(
            rmse["action"], rmse["oracle"], rmse["mismatched"], rmse["reversed"]
        )
    return OpenLoopMetrics(
        episodes=len(indices),
        frames=frame_count,
        action_rmse=rmse["action"],
        reference_rmse=rmse.get("reference"),
        oracle_action_rmse=rmse.get("oracle"),
        other_action_rmse=rmse.get("mismatched"),
        reversed_action_rmse=rmse.get("reversed"),
        other_reference=mismatched.source if has_reference else None,
        exposure_gap=rmse["action"] - rmse["oracle"] if has_reference else None,
        reading=interpretation,
        look_ahead=_compute_look_ahead_errors(errors, policy.embodiment.fps) if has_reference else [],
        baseline_rmse=rmse[baseline],
        baseline=baseline,
        dimensions=[
            DimensionMetrics(
                dimension.name,
                dimension.unit,
                action_rmse=errors["action"].compute_rmse(dimension=index),
                baseline_rmse=errors[baseline].compute_rmse(dimension=index),
            )
            for index, dimension in enumerate(policy.embodiment.actions)
        ],
        actions_per_chunk=len(errors["action"].steps),
        by_episode=_rank_episodes(
            [data.summaries[index] for index in indices],
            frames,
            errors["action"],
            errors[baseline],
            policy.embodiment,
        ),
    )


def _rank_episodes(
    summaries: Sequence[EpisodeSummary],
    frames: FrameTable,
    action_errors: _SquaredErrors,
    baseline_errors: _SquaredErrors,
    embodiment: Embodiment,
) -> list[EpisodeMetrics]:
    episode_metrics = [
        EpisodeMetrics(
            name=summary.name,
            fingerprint=summary.fingerprint,
            frames=summary.length,
            action_rmse=float((sums.mean() / counts.mean()) ** 0.5),
            baseline_rmse=float((baseline_sums.mean() / counts.mean()) ** 0.5),
            worst_dimension=embodiment.action_names[sums.sum(0).argmax()],
            worst_frame=int((sums.sum(1) / counts).argmax()),
        )
        for summary, (sums, counts), (baseline_sums, _) in zip(
            summaries,
            action_errors.split_by_episode(frames),
            baseline_errors.split_by_episode(frames),
            strict=True,
        )
    ]
    return sorted(episode_metrics, key=lambda metrics: -metrics.action_rmse)


def _compute_look_ahead_errors(
    errors: dict[str, _SquaredErrors], fps: float | None
) -> list[LookAheadMetrics]:
    """Omits timesteps that lie beyond the end of every episode."""
    reference = errors["reference"]
    return [
        LookAheadMetrics(
            step=step,
            seconds=step / fps if fps else None,
            frames=int(reference.counts[index]),
            reference_rmse=reference.compute_rmse(index),
            baseline_rmse=min(errors[f"reference: {name}"].compute_rmse(index) for name in BASELINES),
        )
        for index, step in enumerate(reference.steps)
        if reference.counts[index]
    ]


def _generate_predictions(
    policy: Policy,
    requests: list[Request],
    frames: FrameTable,
    frame_indices: np.ndarray,
    mean_action: np.ndarray,
    mismatched: MismatchedReferences,
    actions_per_chunk: int | None,
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each predictor's name, its prediction (broadcastable to [B, T, A]) and its step offsets [T]."""
    plans = _plan_requests(policy, requests)
    validate_actions_per_chunk(actions_per_chunk, len(plans[0].action_steps))
    action_steps, reference_steps = plans[0].action_steps[:actions_per_chunk], plans[0].reference_steps
    yield "action", np.stack([plan.actions[:actions_per_chunk] for plan in plans]), action_steps
    hold_action = _compute_hold_baseline(policy.embodiment, frames.state[frame_indices], mean_action)
    for name, prediction in zip(BASELINES, (mean_action, hold_action), strict=True):
        yield name, prediction, action_steps
        if reference_steps is not None:
            yield f"reference: {name}", prediction, reference_steps
    if reference_steps is None:
        return
    yield "reference", np.array([plan.reference for plan in plans]), reference_steps
    ground_truth = frames.action[frames.get_future_frames(frame_indices, reference_steps)]
    controls = {
        "oracle": ground_truth,
        "mismatched": mismatched.get_references(frame_indices, reference_steps),
        "reversed": ground_truth[:, ::-1],
    }
    for name, references in controls.items():  # The seeds are unchanged, so the head gets the same noise.
        pairs = zip(requests, references, strict=True)
        plans = _plan_requests(
            policy, [replace(request, reference=reference) for request, reference in pairs]
        )
        yield name, np.stack([plan.actions[:actions_per_chunk] for plan in plans]), action_steps


def _plan_requests(policy: Policy, requests: list[Request]) -> list[Plan]:
    """No guard validates these plans, and NumPy would broadcast some wrong shapes."""
    plans = policy.plan_batch(requests)
    horizon, action_dim = len(plans[0].action_steps), policy.embodiment.action_dim
    for plan in plans:
        if (shape := plan.action_samples.shape)[1:] != (horizon, action_dim) or 0 in shape:
            raise AcotError(
                f"Plan.action_samples must have the shape (N, {horizon}, {action_dim}), got {shape}."
            )
        if not np.isfinite(plan.actions).all():
            raise AcotError("Plan.action_samples contains NaN or infinity.")
    return plans


def _compute_hold_baseline(embodiment: Embodiment, state: np.ndarray, mean_action: np.ndarray) -> np.ndarray:
    """[B, 1, A]: the measured state for dimensions that may be positions, otherwise the mean action."""
    actions = np.tile(mean_action, (len(state), 1, 1))
    for index, dimension in enumerate(embodiment.actions):
        state_index = embodiment.get_state_index(index)
        if state_index is not None and dimension.kind not in ("delta", "velocity"):
            actions[:, 0, index] = state[:, state_index]
    return actions
