"""Fitting the normalization statistics and the tokenizer to the training frames."""

from collections import namedtuple
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from acot.codec.codec import Codec, Quantity, compute_target_offsets
from acot.codec.prompts import build_prompt_ids
from acot.codec.representation import Representation
from acot.codec.statistics import PASS_COUNT, Statistics
from acot.codec.tokenizer import SubwordTokenizer, Tokenizer, WordTokenizer
from acot.config import ModelConfig
from acot.data.cache import compute_cache_key, lock_cache_directory
from acot.data.frames import FrameFile, FrameTable
from acot.data.sampling import FrameSubset
from acot.data.validation import has_text
from acot.errors import ConfigError, DatasetError
from acot.types import DatasetProblem, ProgressCallback
from acot.utils.filesystem import write_atomically

BLOCK_FRAME_COUNT = 2**13  # Frames per read, rounded up to complete episodes
BLOCK_VALUE_COUNT = 2**17  # Values per dimension that are accumulated in one call

_STATISTICS_ADAPTER = TypeAdapter(dict[Quantity, Statistics])
# The cache key hashes this type's repr, which must stay the same for existing caches to remain valid.
_RepairKey = namedtuple("Problem", "severity message episode frame")  # type: ignore[name-match]


def fit_tokenizer(initial_tokenizer: Tokenizer | None, instructions: Collection[str]) -> Tokenizer:
    """Extend a word tokenizer with the words of `instructions`. A pretrained tokenizer is unchanged."""
    if not any(map(has_text, instructions)):
        raise DatasetError('No training episode has an instruction. Under [data], add: instruction = "..."')
    if isinstance(initial_tokenizer, SubwordTokenizer):
        return initial_tokenizer
    return (initial_tokenizer or WordTokenizer()).extend_vocabulary(instructions)


def validate_prompt_lengths(
    config: ModelConfig, tokenizer: Tokenizer, instructions: Collection[str], state_dim: int
) -> None:
    max_length = 0
    for instruction in instructions:
        ids = build_prompt_ids(config, tokenizer, instruction, np.ones(state_dim))  # State bin 255
        if config.vocabulary and max(ids, default=0) >= config.vocabulary:
            raise ConfigError(
                f"model.vocabulary is {config.vocabulary}, but the tokenizer produces the ID {max(ids)}. "
                "Remove the setting."
            )
        max_length = max(max_length, len(ids))
    if max_length > config.prompt_length:
        raise ConfigError(
            f"model.prompt_length is {config.prompt_length}, but a prompt has up to {max_length} tokens. "
            f"Set model.prompt_length = {max_length}."
        )


def compute_statistics(
    file: FrameFile,
    training_frames: FrameSubset,
    fingerprints: list[str],
    codec: Codec,
    repairs: Sequence[DatasetProblem],
    cache_root: Path,
    progress: ProgressCallback,
) -> dict[Quantity, Statistics]:
    """Compute the statistics, or load them from a cache keyed by the frames' content and the settings."""
    embodiment, model_config, representation = codec.embodiment, codec.model, codec.representation
    step_offsets: dict[Quantity, np.ndarray | None] = {
        "state": None,
        "actions": compute_target_offsets(model_config, "actions"),
        "reference": compute_target_offsets(model_config, "reference"),
    }
    cache_key = compute_cache_key(
        fingerprints,
        embodiment.state_dim,
        embodiment.action_dim,
        [None if steps is None else steps.tolist() for steps in step_offsets.values()],
        representation,
        [_RepairKey(repair.severity, repair.message, repair.episode, repair.frame) for repair in repairs],
    )
    cache_file, completed_count = cache_root / "statistics" / f"{cache_key.hex()}.json", 0

    def iter_values(steps: np.ndarray | None) -> Iterator[tuple[int, np.ndarray]]:
        nonlocal completed_count
        for block in _read_blocks(file, training_frames):
            if steps is None:
                yield from enumerate(representation.encode_state(block.state).T)
            else:
                yield from _iter_target_values(block, steps, representation)
            completed_count += len(block.state)
            progress(
                "Statistics",
                100 * completed_count // (PASS_COUNT * len(step_offsets) * len(training_frames)),
                100,
                "",
            )

    with lock_cache_directory(cache_file.parent, progress):
        with suppress(FileNotFoundError, ValidationError):
            return _STATISTICS_ADAPTER.validate_json(cache_file.read_bytes())
        statistics = {
            name: Statistics.from_stream(
                partial(iter_values, steps), embodiment.state_dim if steps is None else embodiment.action_dim
            )
            for name, steps in step_offsets.items()
        }
        with write_atomically(cache_file) as temporary_path:
            temporary_path.write_bytes(_STATISTICS_ADAPTER.dump_json(statistics))
        return statistics


def _read_blocks(file: FrameFile, subset: FrameSubset) -> Iterator[FrameTable]:
    block, frame_count = [], 0
    for segment in subset.segments:
        block.append(segment)
        if (frame_count := frame_count + len(segment)) >= BLOCK_FRAME_COUNT or segment is subset.segments[-1]:
            yield file.read(block)
            block, frame_count = [], 0


def _iter_target_values(
    block: FrameTable, steps: np.ndarray, representation: Representation
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (dimension, values) over all timesteps of all frames' targets, before normalization."""
    frame_count = len(block.action)
    for frames in np.array_split(np.arange(frame_count), 1 + frame_count * len(steps) // BLOCK_VALUE_COUNT):
        targets = representation.encode_actions(
            block.action[block.get_future_frames(frames, steps)], block.state[frames]
        )
        yield from enumerate(np.moveaxis(targets, 2, 0))
