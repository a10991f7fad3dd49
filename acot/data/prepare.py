"""The pipeline from datasets on disk to validated, split and normalized training samples."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain, compress, pairwise
from operator import attrgetter
from pathlib import Path

import numpy as np

from acot.checkpoints.manifest import Ancestry, Manifest
from acot.codec.codec import Codec
from acot.codec.prompts import validate_distinct_prompts
from acot.codec.tokenizer import Tokenizer
from acot.compatibility import match_cameras, summarize_mix
from acot.compatibility.check import is_same_robot
from acot.compatibility.signature import Signature
from acot.config import Config, DataConfig
from acot.data.cache import ImageCache, build_image_cache, resolve_cache_root
from acot.data.codec_setup import GroupCodecs, build_group_codecs
from acot.data.dataset import Dataset, open_dataset
from acot.data.dataset_statistics import compute_statistics, fit_tokenizer, validate_prompt_lengths
from acot.data.formats.rosbag import RosbagSource
from acot.data.frames import FrameFile
from acot.data.inheritance import align_dimensions, merge_parent_statistics, resolve_rotations
from acot.data.outliers import repair_outliers
from acot.data.sampling import FrameSubset, MixtureSampler, select_subtask_frames
from acot.data.selection import restore_episodes
from acot.data.sketches import CANDIDATE_COUNT, build_sketches, hash_windows
from acot.data.split import split_episodes
from acot.data.training_data import EmbodimentData, TrainingData
from acot.data.validation import EpisodeSummary, raise_on_errors, summarize_problems, validate_dataset
from acot.errors import ConfigError
from acot.types import Embodiment, Episode, ProgressCallback, ignore_progress

MAX_WARNING_COUNT = 10  # Per dataset


def prepare_training_data(
    config: Config,
    progress: ProgressCallback = ignore_progress,
    tokenizer: Tokenizer | None = None,
    parent: Manifest | None = None,
    ancestry: Ancestry | None = None,
    is_resumed: bool = False,
) -> TrainingData:
    """Validate every episode, fit the codec and build the image cache, reusing cached results.

    `parent` is the checkpoint that provides the initial weights, and `ancestry` its training episodes.
    If `is_resumed`, `parent` is the run's own checkpoint, and its codec is not refitted.
    """
    ancestry = ancestry or Ancestry()
    _validate_mix_overrides(config)
    datasets, warnings = _open_datasets(config.data, parent, is_resumed)
    signatures = [Signature.from_dataset(dataset) for dataset in datasets]
    groups, new_warnings = build_group_codecs(config, datasets, signatures, parent, is_resumed)
    warnings += new_warnings
    model_config, cache_root = groups[0].codecs[0].model, resolve_cache_root(config.data.cache, datasets)

    with ExitStack() as stack:
        files = [
            stack.enter_context(closing(FrameFile(group.codecs[0].embodiment, cache_root)))
            for group in groups
        ]
        ids_by_instruction: dict[str, int] = {}
        dataset_files: dict[int, FrameFile] = {}
        for group, file in zip(groups, files, strict=True):
            file.instruction_ids = ids_by_instruction
            dataset_files |= dict.fromkeys(group.dataset_indices, file)
        reports, sampled_ranges, sketch_candidates, episode_lengths = [], [], {}, []

        def add_episode(file: FrameFile, episode: Episode) -> None:
            file.add(episode)
            episode_lengths.append(len(episode))
            sketch_candidates[episode.fingerprint] = hash_windows(episode)[:CANDIDATE_COUNT].copy()
            sampled_ranges.append(
                select_subtask_frames(episode) if config.data.sample == "subtasks" else [range(len(episode))]
            )

        for index, dataset in enumerate(datasets):
            reports.append(validate_dataset(dataset, progress, partial(add_episode, dataset_files[index])))
            raise_on_errors(dataset, reports[-1].problems)
        episodes = [episode for report in reports for episode in report.episodes]
        episode_offsets = np.cumsum([0, *episode_lengths])
        spans = _list_spans(episode_offsets)
        dataset_indices = np.repeat(range(len(datasets)), [len(dataset) for dataset in datasets])
        fingerprints = [[episode.fingerprint for episode in report.episodes] for report in reports]
        held_out, new_warnings = split_episodes(
            datasets, [report.episodes for report in reports], config.data.held_out, ancestry
        )
        if parent and is_resumed and _has_same_episodes(parent, datasets, fingerprints):
            stored_held_out = set(sketch_candidates).difference(parent.trained_on)
            if stored_held_out != held_out:
                held_out = stored_held_out
                new_warnings = ["the resumed run keeps its held-out split, which differs from a new run's."]
        is_training = np.array([episode.fingerprint not in held_out for episode in episodes])
        warnings += new_warnings

        training_masks = [is_training & (dataset_indices == index) for index in range(len(datasets))]
        sampled_segments = [
            [span[segment.start : segment.stop] for segment in ranges]
            for span, ranges in zip(spans, sampled_ranges, strict=True)
        ]
        subsets = [
            FrameSubset(list(chain.from_iterable(compress(sampled_segments, mask))))
            for mask in training_masks
        ]
        instructions = {
            instruction for episode in compress(episodes, is_training) for instruction in episode.instructions
        }
        if not is_resumed:
            tokenizer = fit_tokenizer(tokenizer, instructions)
            validate_distinct_prompts(model_config, tokenizer, instructions)
        else:
            tokenizer = groups[0].codecs[0].tokenizer
        validate_prompt_lengths(model_config, tokenizer, ids_by_instruction, groups[0].codecs[0].state_width)

        embodiments: list[EmbodimentData] = []
        local_offsets, embodiment_indices = np.zeros((2, len(episodes)), int)
        instruction_ids = np.empty(episode_offsets[-1] if groups[1:] else 0, np.int32)
        for group, file in zip(groups, files, strict=True):
            is_in_group = np.isin(dataset_indices, group.dataset_indices)
            frames, local_instruction_ids = file.map_frames()
            local_offsets[is_in_group] = frames.episode_offsets[:-1]
            if groups[1:]:
                instruction_ids[np.repeat(is_in_group, episode_lengths)] = local_instruction_ids
            else:  # Stays on disk
                instruction_ids = local_instruction_ids
            fitted, new_warnings = _fit_codec(
                config,
                group,
                file,
                list(compress(episodes, is_in_group)),
                is_training[is_in_group],
                is_resumed,
                cache_root,
                progress,
            )
            warnings += [f"{group.name}: {line}" for line in new_warnings] if groups[1:] else new_warnings
            local_held_out = list(compress(_list_spans(frames.episode_offsets), ~is_training[is_in_group]))
            for codec, indices in zip(group.codecs, group.camera_sets, strict=True):
                embodiment_indices[np.isin(dataset_indices, indices)] = len(embodiments)
                codec = replace(fitted, embodiment=codec.embodiment, layout=codec.layout, tokenizer=tokenizer)
                summary = summarize_mix([signatures[index] for index in indices])
                embodiments.append(EmbodimentData(codec, frames, local_held_out, indices, summary))

    caches: list[ImageCache] = []
    for index, (dataset, report) in enumerate(zip(datasets, reports, strict=True)):
        occurrence_index = [earlier.path for earlier in datasets[:index]].count(dataset.path)
        codec = next(entry.codec for entry in embodiments if index in entry.dataset_indices)
        cameras = list(match_cameras(codec.embodiment.cameras, dataset.cameras).values())
        caches.append(
            build_image_cache(
                dataset,
                report.episodes,
                cameras,
                model_config.image_size,
                cache_root,
                progress,
                occurrence_index,
            )
        )
        raise_on_errors(dataset, caches[-1].problems)
        lines = summarize_problems([*report.problems, *caches[-1].problems], MAX_WARNING_COUNT)
        warnings += [f"{dataset.path}: {line}" for line in lines] if config.data.mix else lines
    weights = [entry.weight for entry in config.data.mix if entry.weight]
    return TrainingData(
        datasets=datasets,
        embodiments=embodiments,
        episode_offsets=episode_offsets,
        local_offsets=local_offsets,
        embodiment_indices=embodiment_indices,
        instructions=list(ids_by_instruction),
        instruction_ids=instruction_ids,
        caches=caches,
        cached_episodes=[episode for cache in caches for episode in cache.episodes],
        training=FrameSubset(list(compress(spans, is_training))),
        held_out=FrameSubset(list(compress(spans, ~is_training))),
        mixture=MixtureSampler(subsets, weights or list(map(len, subsets))),
        trained_on=[episode.fingerprint for episode in compress(episodes, is_training)],
        fingerprints=fingerprints,
        sketches=[
            sketch
            for fingerprint, sketch in build_sketches(sketch_candidates).items()
            if fingerprint not in held_out
        ],
        ancestry=ancestry,
        has_parent_statistics=any(group.statistics_source for group in groups),
        warnings=warnings,
    )


def _validate_mix_overrides(config: Config) -> None:
    for key in sorted(config.overridden_keys):
        name = key.removeprefix("data.")
        if config.data.mix and all(name in table.model_fields_set for table in config.data.mix):
            raise ConfigError(
                f"--set {key} has no effect, since every [[data.mix]] table sets {name}. Change the tables."
            )


def _list_spans(episode_offsets: np.ndarray) -> list[range]:
    return [range(*bounds) for bounds in pairwise(episode_offsets.tolist())]


def _fit_codec(
    config: Config,
    group: GroupCodecs,
    file: FrameFile,
    episodes: Sequence[EpisodeSummary],
    is_training: np.ndarray,
    is_resumed: bool,
    cache_root: Path,
    progress: ProgressCallback,
) -> tuple[Codec, list[str]]:
    """Repair the frames in `file`. Return a codec with their rotations and statistics, and warnings."""
    codec = group.codecs[0]
    warnings: list[str] = []
    if not is_resumed:
        rotations, warnings = resolve_rotations(file, codec, config.data, group.statistics_source)
        codec = replace(codec, rotations=rotations)
    names = [episode.name for episode in episodes]
    repairs = (
        repair_outliers(file, codec.embodiment, codec.representation, names)
        if config.data.repair_outliers
        else []
    )
    warnings += summarize_problems(repairs, MAX_WARNING_COUNT)
    if is_resumed:
        return codec, warnings
    training = FrameSubset(list(compress(_list_spans(np.cumsum([0, *file.episode_lengths])), is_training)))
    trained_on = [episode.fingerprint for episode in compress(episodes, is_training)]
    statistics = compute_statistics(file, training, trained_on, codec, repairs, cache_root, progress)
    codec, new_warnings = merge_parent_statistics(
        replace(codec, statistics=statistics), group.statistics_source
    )
    return codec, warnings + new_warnings


def _has_same_episodes(
    manifest: Manifest, datasets: Sequence[Dataset], fingerprints: list[list[str]]
) -> bool:
    get_split = attrgetter("split", "validation_episodes")
    current = list(zip((get_split(dataset.config) for dataset in datasets), fingerprints, strict=True))
    return current == [(get_split(recorded.settings), recorded.episodes) for recorded in manifest.datasets]


def _open_datasets(
    data_config: DataConfig, parent: Manifest | None, is_resumed: bool
) -> tuple[list[Dataset], list[str]]:
    """The datasets, and a warning for each dataset that is reordered to match the parent."""
    datasets: list[Dataset] = []
    warnings = []
    for index, dataset_config in enumerate(data_config.list_dataset_configs()):
        if dataset_config.path is None:
            raise ConfigError('data.path is not set. Under [data], add: path = "my-dataset"')
        dataset = open_dataset(dataset_config.path, dataset_config)
        if parent and is_resumed and index < len(parent.datasets):
            dataset = restore_episodes(dataset, dataset_config, parent.datasets[index])
        raise_on_errors(dataset, dataset.problems)
        if datasets and isinstance(dataset.source, RosbagSource):  # A bag's joint order is arbitrary.
            dataset = _align_to_robot(dataset, [earlier.embodiment for earlier in datasets])
        datasets.append(
            _align_to_robot(dataset, [entry.codec.embodiment for entry in parent.list_embodiments()])
            if parent
            else dataset
        )
        if datasets[-1] is not dataset:
            embodiment = datasets[-1].embodiment
            warnings.append(
                f"{dataset.path}: the dimensions are reordered to those of train.start. The policy takes the "
                f"state {list(embodiment.state_names)} and plans {list(embodiment.action_names)}."
            )
    return datasets, warnings


def _align_to_robot(dataset: Dataset, embodiments: Sequence[Embodiment]) -> Dataset:
    """Use the dimension order of the first of `embodiments` with the same robot, or else of the first."""
    matches = (other for other in embodiments if is_same_robot(other.robot, dataset.embodiment.robot))
    return align_dimensions(dataset, next(matches, embodiments[0]))
