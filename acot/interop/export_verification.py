"""Compares an export with its source checkpoint, on synthetic observations and fixed noise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from acot.checkpoints.manifest import Manifest
from acot.codec.codec import Codec, Target, compute_target_offsets
from acot.codec.tokenizer import WordTokenizer
from acot.errors import AcotError
from acot.policies.network_policy import NetworkPolicy
from acot.types import Observation, Plan, Request

IMAGE_SIZES = ((480, 640), (224, 224), (360, 640), (96, 64))
INSTRUCTIONS = ("pick up the red cube", "stop", "put the bowl on the plate, then close the drawer", "open it")

Batches = Sequence[Sequence[Request]]


def make_synthetic_batches(manifest: Manifest) -> Batches:
    """Return a single request, and a batch that covers several samples, a reference and a delay."""
    codec, rng = manifest.codec, np.random.default_rng(0)
    observations = [
        Observation(
            {camera: _make_image(rng, size) for camera in codec.embodiment.cameras},
            _make_state(rng, codec),
            instruction,
        )
        for size, instruction in zip(IMAGE_SIZES, _make_instructions(rng, manifest), strict=True)
    ]
    single, multi_sample, guided, delayed = (
        Request(observation, seed) for seed, observation in enumerate(observations)
    )
    if codec.model.ear:
        guided = replace(guided, reference=_make_trajectory(rng, codec, "reference", guided)[0])
    previous = Plan(
        _make_trajectory(rng, codec, "actions", delayed), compute_target_offsets(codec.model, "actions")
    )
    delayed = replace(delayed, previous=previous, delay=min(2, codec.model.max_delay))
    return [[single], [replace(multi_sample, samples=2), guided, delayed]]


def plan_batches(policy: NetworkPolicy, batches: Batches) -> list[Plan]:
    return [plan for batch in batches for plan in policy.plan_batch(batch)]


def compute_plan_differences(codec: Codec, expected: Sequence[Plan], actual: Sequence[Plan]) -> np.ndarray:
    """Return the absolute difference of every chunk and reference value, in normalized action units."""
    differences = []
    for expected_plan, actual_plan in zip(expected, actual, strict=True):
        pairs: dict[Target, tuple[np.ndarray | None, np.ndarray | None]] = {
            "actions": (expected_plan.action_samples, actual_plan.action_samples),
            "reference": (expected_plan.reference_samples, actual_plan.reference_samples),
        }
        for target, (expected_values, actual_values) in pairs.items():
            if expected_values is not None:
                # Allow one ULP, which for a large position can exceed a small normalization scale.
                error = np.abs(expected_values - actual_values) - np.spacing(np.abs(expected_values))
                scale = codec.statistics[target].compute_scaling(codec.normalization)[1]
                differences.append((error.clip(min=0) / scale).ravel())
    return np.concatenate(differences)


def _make_image(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Render a few colored discs on an unevenly lit background, with sensor noise."""
    rows, columns = np.linspace(0, 1, size[0])[:, None], np.linspace(0, 1, size[1])
    light = 1 + rng.uniform(-0.3, 0.3) * rows + rng.uniform(-0.3, 0.3) * columns
    colors = np.full((*size, 3), rng.uniform(90, 170) + rng.uniform(-15, 15, 3))
    for row, column, radius in rng.uniform([0.1, 0.1, 0.04], [0.9, 0.9, 0.12], (5, 3)):
        colors[np.hypot(rows - row, columns - column) < radius] = rng.uniform(0, 255, 3)
    return (colors * light[..., None] + rng.normal(0, 3, colors.shape)).clip(0, 255).astype(np.uint8)


def _make_state(rng: np.random.Generator, codec: Codec) -> np.ndarray:
    statistics = codec.robot_statistics["state"]
    center, scale = statistics.compute_scaling(codec.normalization)
    return (
        (center + scale * rng.uniform(-1, 1, len(center)))
        .clip(statistics.min, statistics.max)
        .astype(np.float32)
    )


def _make_trajectory(rng: np.random.Generator, codec: Codec, target: Target, request: Request) -> np.ndarray:
    """Return a linear trajectory [1, horizon, A] within the normalized range."""
    start, end = rng.uniform(-1, 1, (2, codec.action_width))
    waypoints = np.linspace(start, end, len(compute_target_offsets(codec.model, target)))
    return codec.decode_actions(target, waypoints[None], request.observation.state[None])


def _make_instructions(rng: np.random.Generator, manifest: Manifest) -> list[str]:
    """Return instructions of several lengths in the policy's vocabulary, truncated to its prompt length."""
    codec, instructions = manifest.codec, []
    widest_state = np.full(codec.state_width, 0.9)
    for instruction in INSTRUCTIONS:
        words = instruction.split()
        if isinstance(codec.tokenizer, WordTokenizer):
            words = [str(word) for word in rng.choice(codec.tokenizer.words, len(words))]
        while len(words) > 1 and not _can_encode_prompt(codec, " ".join(words), widest_state):
            words.pop()
        instructions.append(" ".join(words))
    return instructions


def _can_encode_prompt(codec: Codec, instruction: str, state: np.ndarray) -> bool:
    try:
        codec.encode_prompt(instruction, state)
    except AcotError:
        return False
    return True
