"""The train/validation split. It is keyed by content, so duplicates of an episode are in the same split."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import compress

from acot.checkpoints.manifest import Ancestry
from acot.data.dataset import Dataset
from acot.data.sketches import SketchIndex, hash_windows
from acot.data.validation import EpisodeSummary
from acot.errors import ConfigError, format_truncated_list

MAX_HELD_OUT_COUNT = 100  # Episodes per dataset
MAX_COPY_COUNT = 3  # More episodes with the same values are a behavior, not accidental copies.


def find_recurring(fingerprints: Iterable[str]) -> set[str]:
    """Fingerprints ignore images, so a scripted or discrete behavior has the same one in many scenes."""
    return {fingerprint for fingerprint, count in Counter(fingerprints).items() if count > MAX_COPY_COUNT}


def find_untrained(
    dataset: Dataset, episodes: Sequence[EpisodeSummary], ancestry: Ancestry
) -> list[EpisodeSummary]:
    """The `episodes` that `ancestry` was not trained on, in whole or in part."""
    trained_on, sketches = set(ancestry.trained_on), SketchIndex(ancestry.sketches)

    def is_trained_on(summary: EpisodeSummary) -> bool:
        if summary.fingerprint in trained_on or not trained_on:
            return bool(trained_on)
        # Read all stored dimensions: data.state_dims and data.action_dims may differ from the ancestor's.
        stored = dataset.source.read_episode(dataset.source_indices[summary.index])
        return stored.fingerprint in trained_on or sketches.has_overlap(hash_windows(stored))

    return [summary for summary in episodes if not is_trained_on(summary)]


def split_episodes(
    datasets: Sequence[Dataset],
    summaries: Sequence[Sequence[EpisodeSummary]],
    fraction: float,
    ancestry: Ancestry,
) -> tuple[set[str], list[str]]:
    """The fingerprints to hold out, and warnings.

    Each dataset holds out its declared validation split, or else `fraction` of its episodes. An episode that
    an ancestor was trained on, or whose values recur, is held out only if data.validation_episodes lists it.
    """
    keys = [
        {episode.index: _get_split_key(dataset, episode) for episode in episodes}
        for dataset, episodes in zip(datasets, summaries, strict=True)
    ]
    declared_keys = [
        {key for index, key in dataset_keys.items() if dataset.episode_metadata[index].is_validation}
        for dataset, dataset_keys in zip(datasets, keys, strict=True)
    ]
    is_explicit = [dataset.has_explicit_validation for dataset in datasets]
    explicit = set[str]().union(*compress(declared_keys, is_explicit))
    recurring = set[str]().union(*(find_recurring(dataset_keys.values()) for dataset_keys in keys))
    held_out, training_keys, warnings = set(explicit), set(), []
    for dataset, episodes, dataset_keys, declared in zip(
        datasets, summaries, keys, declared_keys, strict=True
    ):
        all_keys = set(dataset_keys.values())
        untrained = find_untrained(dataset, episodes, ancestry)
        eligible = {dataset_keys[episode.index] for episode in untrained}
        if dataset.has_explicit_validation:
            _validate_declared_episodes(dataset, dataset_keys)
            selected = declared
            trained_keys = declared - eligible
            if names := [episode.name for episode in episodes if dataset_keys[episode.index] in trained_keys]:
                warnings.append(
                    f"{dataset.path}: train.start was trained on the validation episodes "
                    f"{format_truncated_list(names)}, so their error is too low."
                )
        elif 0 < len(declared) < len(all_keys):
            selected = declared & eligible - recurring
        else:
            inherited = set(ancestry.held_out)
            inherited |= {
                dataset_keys[episode.index] for episode in episodes if episode.fingerprint in inherited
            }
            selected = _select_held_out(sorted(eligible - recurring), inherited, fraction, len(all_keys))
        if dataset.has_explicit_validation and not declared:
            raise ConfigError(
                f"{dataset.path}: every episode in data.validation_episodes is excluded or failed. "
                "List other episodes, or remove the setting."
            )
        if all_keys <= explicit:
            raise ConfigError(
                f"{dataset.path}: every episode is in data.validation_episodes, or is a duplicate of one "
                "that is, so none is left to train on. List fewer episodes in that setting."
            )
        held_out |= selected
        # Each dataset retains a training episode, even if another dataset's fraction selects it.
        training_keys.add(max(all_keys - explicit - selected or all_keys - explicit))
        if fraction and not selected and len(eligible) < len(all_keys):
            warnings.append(
                f"{dataset.path}: no episode is held out, because train.start was trained on "
                f"{len(all_keys) - len(eligible)} of the {len(all_keys)}."
            )
        elif fraction and not selected and all_keys & recurring:
            warnings.append(
                f"{dataset.path}: no episode is held out, because the {len(episodes)} episodes have only "
                f"{len(all_keys)} distinct sequences of states and actions. Evaluate on a suite or a robot."
            )
    held_out -= training_keys
    return {
        episode.fingerprint
        for episodes, dataset_keys in zip(summaries, keys, strict=True)
        for episode in episodes
        if dataset_keys[episode.index] in held_out
    }, warnings


def _validate_declared_episodes(dataset: Dataset, keys: dict[int, str]) -> None:
    """Reject a validation episode whose copies would remove a behavior from training."""
    metadata = dataset.episode_metadata
    counts = Counter(key for index, key in keys.items() if not metadata[index].is_validation)
    for index, key in keys.items():
        if metadata[index].is_validation and counts[key] >= MAX_COPY_COUNT:
            raise ConfigError(
                f"{dataset.path}: data.validation_episodes: {metadata[index].name} has the states and "
                f"actions of {counts[key]} training episodes, which would be held out too. Remove it from "
                "the setting."
            )


def _get_split_key(dataset: Dataset, episode: EpisodeSummary) -> str:
    """The fingerprint of all stored frames, so that trimming or shifting an episode does not move it."""
    selection = dataset.get_frame_selection(episode.index)
    return selection.source_fingerprint if selection else episode.fingerprint


def _select_held_out(
    eligible: list[str], ancestor_held_out: Container[str], fraction: float, episode_count: int
) -> set[str]:
    """The ancestors' held-out episodes plus `fraction` of the new ones, capped at `fraction` of all."""

    def count_held_out(total: int) -> int:
        """The number of episodes to hold out, leaving at least one for training."""
        return (
            min(max(1, round(fraction * total)), MAX_HELD_OUT_COUNT, total - 1) if fraction and total else 0
        )

    new = [fingerprint for fingerprint in eligible if fingerprint not in ancestor_held_out]
    inherited = [fingerprint for fingerprint in eligible if fingerprint in ancestor_held_out]
    return set(sorted(inherited + new[: count_held_out(len(new))])[: count_held_out(episode_count)])
