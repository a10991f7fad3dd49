"""Detecting the angles that wrap, and the quaternions and rotation vectors that flip sign.

Shapes: T frames, N sampled frames, D dimensions of the state or the action, W values of one rotation.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from acot.codec.codec import Codec
from acot.codec.rotations import ROTATION_WIDTHS, Rotation, Rotations, align_to_centers
from acot.codec.statistics import Statistics
from acot.data.frames import SAMPLE_FRAME_COUNT, FrameFile
from acot.errors import DatasetError
from acot.types import Embodiment, compute_gripper_mask

# Radians, LeRobot's -100 to 100, degrees, the ticks of a 12-bit servo encoder, and millidegrees
PERIODS = (math.tau, 200, 360, 4096, 360_000)
QUATERNION_PERIOD = 2  # The distance from q to -q
MAX_STEP, MAX_MEDIAN_STEP = 0.125, 0.1  # In periods per frame. Larger steps are noise.
MAX_VECTOR_RADIUS = 1.0  # Maximum radius of a cluster of quaternions or rotation vectors
MAX_STEP_RATIO = 5  # Maximum ratio of the unwrapped step across a wrap to the adjacent steps
PERIOD_TOLERANCE = 0.002  # Fraction of a period, for rounding and sensor noise
NORM_TOLERANCE = 0.01  # Norm error of a quaternion that is rounded to two decimals
MAX_JITTER_FRAMES = 4  # Maximum mean duration of a noise-induced wrap of a constant angle
# If the values are ambiguous, a dimension with one of these names counts as a rotation.
ROTATION_NAME = re.compile(r"roll|pitch|yaw|euler|rpy|quat|rotvec|orient|(?<![a-z])[qr][wxyz](?![a-z])", re.I)
CENTER_CANDIDATE_COUNT, CENTER_SAMPLE_COUNT = 64, 1024


def describe_rotation(rotation: Rotation, modality: str, names: Sequence[str]) -> str:
    first, last = names[rotation.start], names[rotation.indices[-1]]
    if rotation.kind == "angle":
        return f"{modality} '{first}' is an angle that wraps with period {rotation.period:.4g}"
    return f"{modality} '{first}' to '{last}' is a {rotation.kind} that flips sign"


def detect_rotations(
    episodes: Iterable[np.ndarray], sample: np.ndarray, embodiment: Embodiment, modality: str
) -> tuple[Rotation, ...]:
    """The rotations that are discontinuous within or between `episodes`, each [T, D]. `sample` is [N, D]."""
    is_excluded = compute_gripper_mask(embodiment, modality)
    if modality == "action":
        is_excluded |= np.array([action.kind == "velocity" for action in embodiment.actions], bool)
    is_named = [bool(ROTATION_NAME.search(name)) for name in getattr(embodiment, f"{modality}_names")]
    candidates = [
        candidate for candidate in _list_candidates(sample) if not is_excluded[candidate.columns].any()
    ]
    totals: dict[Rotation, np.ndarray] = defaultdict(lambda: np.zeros(2, int))
    for values in episodes if candidates else ():
        max_steps = np.abs(np.diff(values, axis=0)).max(0, initial=0).tolist()
        for candidate in candidates:
            if max(max_steps[candidate.columns]) > candidate.period / 4:
                totals[candidate] += _count_wraps(candidate, values, all(is_named[candidate.columns]))
    ranked = []
    for candidate in candidates:
        wrap_count, jump_count = totals[candidate]
        if wrap_count > jump_count or (
            not jump_count and _has_split_clusters(candidate, sample, all(is_named[candidate.columns]))
        ):
            ranked.append((_rank_candidate(candidate, sample, wrap_count), candidate))
    rotations: list[Rotation] = []
    for _, candidate in sorted(ranked, key=lambda pair: pair[0]):
        if not has_overlap(candidate, rotations):
            rotations.append(_add_raw_statistics(_fit_center(candidate, sample), sample))
    return tuple(sorted(rotations, key=lambda rotation: rotation.start))


def fit_rotations(
    file: FrameFile, embodiment: Embodiment, relative: dict[int, int], parent: Codec | None = None
) -> Rotations:
    """`parent` is the codec whose statistics a fine-tune inherits. Its rotations are preserved."""
    if parent and parent.adapt_to_pi:  # ALOHA joints have limits, so they cannot wrap.
        return parent.rotations
    sample = file.read_sample()
    state, actions = (
        detect_rotations(file.read_modality(modality), getattr(sample, modality), embodiment, modality)
        for modality in ("state", "action")
    )
    actions = tuple(
        _match_state_rotation(rotation, sample.action, sample.state, embodiment, relative)
        for rotation in actions
    )
    commanded = {measured: index for index, measured in relative.items()}
    state = tuple(
        # If the actions do not wrap, center the state on them, so that the relative actions are small.
        _move_center(
            rotation, np.median(sample.action[:, [commanded[index] for index in rotation.indices]], 0)
        )
        if set(rotation.indices) <= set(commanded)
        and all(action_rotation.state_start != rotation.start for action_rotation in actions)
        else rotation
        for rotation in state
    )
    if parent:
        state = _merge_parent_rotations(state, parent.rotations.state, parent.statistics["state"])
        actions = _merge_parent_rotations(actions, parent.rotations.actions, parent.statistics["actions"])
    rotations = Rotations(state, actions)
    _validate_continuity(file, embodiment, relative, rotations)
    return rotations


def find_evaluation_rotations(codec: Codec, episodes: Sequence[np.ndarray]) -> Rotations:
    """The codec's rotations, plus those that wrap only in `episodes`, each an action array [T, A]."""
    actions, trained = np.concatenate(episodes), codec.rotations.actions
    sample = actions[:: 1 + len(actions) // SAMPLE_FRAME_COUNT]
    detected = detect_rotations(episodes, sample, codec.embodiment, "action")
    return Rotations(
        actions=(*trained, *(rotation for rotation in detected if not has_overlap(rotation, trained)))
    )


def _list_candidates(sample: np.ndarray) -> Iterator[Rotation]:
    """Yield every rotation that is consistent with the range of the values."""
    magnitudes = np.abs(sample, dtype=np.float64)
    for index, magnitude in enumerate(np.quantile(magnitudes, 0.99, axis=0, method="lower")):
        yield from (Rotation("angle", index, period) for period in PERIODS if magnitude < 1.02 * period)
    for start in range(sample.shape[1] - ROTATION_WIDTHS["quaternion"] + 1):
        if _has_unit_norm(magnitudes[:, start : start + ROTATION_WIDTHS["quaternion"]]):
            yield Rotation("quaternion", start, QUATERNION_PERIOD)
    for start in range(sample.shape[1] - ROTATION_WIDTHS["rotation vector"] + 1):
        angles = np.linalg.norm(magnitudes[:, start : start + ROTATION_WIDTHS["rotation vector"]], axis=1)
        if 0.9 * math.pi < np.quantile(angles, 0.99, method="lower") < math.pi + PERIOD_TOLERANCE:
            yield Rotation("rotation vector", start)


def _has_unit_norm(magnitudes: np.ndarray) -> bool:
    """Whether the rows of `magnitudes` [N, W] have unit norm, and need all their columns for it.

    A gripper command of ±1, a sine and a cosine, or an axis also has unit norm next to small values.
    """
    is_unit = np.abs(np.linalg.norm(magnitudes, axis=1) - 1) < NORM_TOLERANCE
    if is_unit.mean() <= 0.95:
        return False
    squares = magnitudes[is_unit] ** 2
    errors = np.abs(squares[:, np.argsort(-squares.mean(0))].cumsum(1) - 1).mean(0)
    return bool(errors[-1] < 2 * errors.min() + 1e-6)


def _count_wraps(rotation: Rotation, values: np.ndarray, is_named: bool) -> tuple[int, int]:
    """The number of wraps of `rotation` in `values` [T, D], and the number of other jumps."""
    path, period = values[:, rotation.columns].astype(np.float64), rotation.period
    is_two_level = not is_named and _is_two_level(path, period)
    path = path[np.diff(path, axis=0, prepend=np.inf).any(1)]  # Drop repeats, whose steps are zero.
    if len(path) < 2:
        return 0, 0

    def measure_steps(hypothesis: Rotation) -> np.ndarray:
        return np.linalg.norm(hypothesis.align_values(path[1:], path[:-1]) - path[:-1], axis=1)

    raw_steps, steps = np.linalg.norm(np.diff(path, axis=0), axis=1), measure_steps(rotation)
    is_jump = raw_steps > period / 2
    smooth_steps = np.pad(np.where(is_jump, 0, steps), 1)
    nearby_steps = np.maximum(smooth_steps[:-2], smooth_steps[2:]).clip(min=smooth_steps.mean())
    is_wrap = is_jump & (steps < MAX_STEP_RATIO * nearby_steps + PERIOD_TOLERANCE * period)
    is_wrap &= (steps < MAX_STEP * period) & (
        np.median(steps) < MAX_MEDIAN_STEP * period and not is_two_level
    )
    if rotation.kind == "rotation vector":  # Exclude the wraps that Euler angles explain equally well.
        is_wrap &= steps < measure_steps(replace(rotation, kind="angle")) - 1e-6
    is_relevant = raw_steps < 1.5 * period  # Ignore corrupt values far outside the range.
    is_other_jump = ~is_wrap & (raw_steps > period / 4)
    return int((is_wrap & is_relevant).sum()), int((is_other_jump & is_relevant).sum())


def _is_two_level(path: np.ndarray, period: float) -> bool:
    """Whether `path` [T, W] only switches between two levels, as a gripper command does.

    Unwrapping would merge the levels. A rotation moves between its wraps, or jitters across the wrap.
    """
    squared_steps = np.square(np.diff(path, axis=0)).sum(1)
    is_jump = squared_steps > (period / 4) ** 2
    if not is_jump.any() or is_jump.all():
        return False
    is_second_level = np.append(0, is_jump.cumsum()) % 2 == 1
    levels = path[is_second_level], path[~is_second_level]
    noise = squared_steps[~is_jump].mean()  # White noise has twice its variance as its mean squared step.
    if noise and sum(len(level) * level.var(0).sum() for level in levels) > noise * len(path):
        return False
    frame_count = min(map(len, levels)) if noise else len(path) / 2
    return bool(frame_count > MAX_JITTER_FRAMES * math.ceil(is_jump.sum() / 2))


def _has_split_clusters(rotation: Rotation, sample: np.ndarray, is_named: bool) -> bool:
    """Whether the values form two separate clusters that are one cluster in another encoding."""
    values, max_radius = sample[:, rotation.columns], MAX_VECTOR_RADIUS
    if rotation.kind == "angle":
        max_gap = 0.05 if is_named else 0.01  # From a cluster to the wrap, in periods
        extremes = np.array([values.min(), values.max()]) / rotation.period
        max_radius = 0.45 * rotation.period
        if min(np.abs(extremes - (low, low + 1)).max() for low in (-0.5, 0)) > max_gap:
            return False
    elif rotation.kind == "rotation vector" and not is_named:  # Three joints may be mirrored too.
        return False
    if not is_named and len(np.unique(values, axis=0)) <= 2:  # A flag that is constant in each episode
        return False
    center = _fit_center(rotation, sample).center
    aligned = rotation.align_values(values, center)
    is_changed = (aligned != values).any(1)
    radius = np.linalg.norm(aligned - center, axis=1).max()
    return bool(0 < is_changed.mean() < 1 and radius < max_radius)


def _rank_candidate(rotation: Rotation, sample: np.ndarray, wrap_count: int) -> tuple[int, float]:
    """The sort key that ranks overlapping candidates. The lowest is selected."""
    if rotation.kind == "quaternion":
        return 0, float(np.median(np.abs(np.linalg.norm(sample[:, rotation.columns], axis=1) - 1)))
    # Only a flip within an episode distinguishes a rotation vector from Euler angles.
    return 2 if rotation.kind == "angle" else 1 if wrap_count else 3, -wrap_count


def has_overlap(rotation: Rotation, others: Iterable[Rotation]) -> bool:
    return any(set(rotation.indices) & set(other.indices) for other in others)


def _fit_center(rotation: Rotation, sample: np.ndarray) -> Rotation:
    """Return `rotation` with the center that puts its discontinuity as far from the data as possible."""
    raw_values = sample[:, rotation.columns].astype(np.float64)
    values = raw_values[:: 1 + len(raw_values) // CENTER_SAMPLE_COUNT]
    anchors = values[:: 1 + len(values) // CENTER_CANDIDATE_COUNT, None]
    distances = np.linalg.norm(rotation.align_values(values, anchors) - anchors, axis=2)
    aligned = rotation.align_values(raw_values, anchors[np.quantile(distances, 0.995, axis=1).argmin()])
    center = np.quantile(aligned, [0.002, 0.998], axis=0).mean(0)
    return replace(rotation, center=tuple(center.tolist()))


def _add_raw_statistics(rotation: Rotation, sample: np.ndarray) -> Rotation:
    values = sample[:, rotation.columns].astype(np.float64).clip(-rotation.period, rotation.period)
    low, q01, q99, high = np.quantile(values, [0, 0.01, 0.99, 1], axis=0)
    if rotation.kind != "angle":  # The robot may report either sign.
        low, high = np.minimum(low, -high), np.maximum(high, -low)
    statistics = np.array([values.mean(0), values.std(0), low, q01, q99, high])
    return replace(rotation, raw_statistics=Statistics(*map(tuple, statistics.tolist())))


def _match_state_rotation(
    rotation: Rotation,
    actions: np.ndarray,
    state: np.ndarray,
    embodiment: Embodiment,
    relative: dict[int, int],
) -> Rotation:
    """Set `state_start`, if the state [N, S] measures this rotation of the actions [N, A]."""
    measured = [relative.get(index, embodiment.get_state_index(index)) for index in rotation.indices]
    start, kind = measured[0], embodiment.actions[rotation.start].kind
    if start is None or measured != list(range(start, start + len(measured))):
        return rotation
    if rotation.start not in relative and kind != "position":
        # A delta action can also match by name or index, but only a position tracks its state.
        commanded, observed = actions[:, rotation.columns], state[:, start : start + len(measured)]
        lag, spread = (
            np.linalg.norm(rotation.align_values(commanded, anchor) - anchor, axis=1).mean()
            for anchor in (observed, rotation.center)
        )
        if lag > max(spread, PERIOD_TOLERANCE * rotation.period):
            return rotation
    return replace(rotation, state_start=start)


def _merge_parent_rotations(
    detected: tuple[Rotation, ...], inherited: tuple[Rotation, ...], statistics: Statistics
) -> tuple[Rotation, ...]:
    """Append the newly detected rotations to `inherited`, centered on the parent's training mean."""
    added = (rotation for rotation in detected if not has_overlap(rotation, inherited))
    return inherited + tuple(
        _move_center(rotation, np.array(statistics.mean[rotation.columns])) for rotation in added
    )


def _move_center(rotation: Rotation, anchor: np.ndarray) -> Rotation:
    """Replace the center with its equivalent that is nearest to `anchor` [W]."""
    return replace(rotation, center=tuple(rotation.align_values(np.array(rotation.center), anchor).tolist()))


def _validate_continuity(
    file: FrameFile, embodiment: Embodiment, relative: dict[int, int], rotations: Rotations
) -> None:
    """A rotation that covers a full turn has no continuous encoding, except as a path from the state."""
    for rotation in rotations.actions:
        if rotation.state_start is None and _has_residual_wraps(rotation, file.read_modality("action")):
            raise DatasetError(
                f"The {describe_rotation(rotation, 'action', embodiment.action_names)}. It covers a full "
                "turn, so it can be learned only relative to the state. List it in data.relative, or set "
                "data.unwrap_rotations = false to train on the discontinuous values."
            )
    unwrapped = {index for rotation in rotations.actions for index in rotation.indices}
    for rotation in rotations.state:
        indices = [index for index in relative.keys() - unwrapped if relative[index] in rotation.indices]
        if indices and _has_residual_wraps(rotation, file.read_modality("state")):
            raise DatasetError(
                f"The {describe_rotation(rotation, 'state', embodiment.state_names)}. It covers a full turn "
                f"and the action '{embodiment.action_names[min(indices)]}' does not wrap, so their "
                "difference is discontinuous. Set data.relative to a list without that action."
            )


def _has_residual_wraps(rotation: Rotation, episodes: Iterable[np.ndarray]) -> bool:
    return any(_count_wraps(rotation, align_to_centers(values, (rotation,)), True)[0] for values in episodes)
