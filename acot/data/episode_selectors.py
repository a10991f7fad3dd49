"""Resolving the episode names, IDs and ranges in settings such as data.episodes and data.instructions."""

import csv
import io
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from acot.config.data import ALL_SPLITS, DatasetConfig
from acot.data.columns import format_toml
from acot.data.decoding import read_text
from acot.errors import ConfigError, format_truncated_list
from acot.types import EpisodeMetadata

CSV_COLUMNS = ("episode", "instruction")
# The settings that refer to episodes, and so are valid only for one dataset's names and IDs
EPISODE_LIST_KEYS = ("exclude", "episodes", "validation_episodes", "success")
EPISODE_SELECTOR_KEYS = (*EPISODE_LIST_KEYS, "instructions")


class EpisodeLookup:
    """Finds episodes by name, by file name with or without the suffix, by ID, or by a range of IDs."""

    def __init__(self, path: Path, episode_metadata: Sequence[EpisodeMetadata], must_exist: bool) -> None:
        self.path, self.episode_metadata, self.must_exist = path, episode_metadata, must_exist
        self._index_by_name = {metadata.name: index for index, metadata in enumerate(episode_metadata)}
        self._indices_by_alias: dict[str, set[int]] = defaultdict(set)
        directory = path.resolve()
        for index, metadata in enumerate(episode_metadata):
            name = Path(metadata.name.lower())
            for key in (name.as_posix(), name.name, name.stem, name.as_posix().removesuffix(name.suffix)):
                self._indices_by_alias[key].add(index)
            # Also accept the episode's name relative to up to three parent directories.
            parent_parts = (directory.parent if metadata.name == path.name else directory).parts
            for depth in (1, 2, 3):
                self._indices_by_alias["/".join([*parent_parts[-depth:], metadata.name]).lower()].add(index)
            if metadata.episode_id is not None:
                self._indices_by_alias[str(metadata.episode_id)].add(index)
        self._ids = sorted(
            metadata.episode_id for metadata in episode_metadata if metadata.episode_id is not None
        )

    def find_all_indices(self, keys: Iterable[int | str], origin: str) -> set[int]:
        return {index for key in keys for index in self.find_indices(key, origin)}

    def find_indices(self, key: int | str, origin: str) -> list[int]:
        """The index of the episode `key`, or those of a range. Can be empty unless `must_exist` is true."""
        normalized_key = str(key).strip().replace("\\", "/")
        if normalized_key in self._index_by_name:
            return [self._index_by_name[normalized_key]]
        # pandas writes 3.0 for 3 in a column with missing values.
        id_match = re.fullmatch(r"(\d{1,18})(\.0+)?", normalized_key)
        indices = sorted(
            self._indices_by_alias.get(str(int(id_match[1])) if id_match else normalized_key.lower(), ())
        )
        # LeRobot's file names
        file_match = re.fullmatch(r"episode_(\d{1,18})(\.parquet|\.mp4)?", normalized_key)
        if not indices and file_match:
            indices = sorted(self._indices_by_alias.get(f"episode {int(file_match[1])}", ()))
        if len(indices) > 1:
            candidates = format_truncated_list(
                [format_toml(self.episode_metadata[index].name) for index in indices]
            )
            raise ConfigError(f"{origin}: {format_toml(key)} is ambiguous: {candidates}. Use the full name.")
        if not indices and (bounds := re.fullmatch(r"(\d{1,18})\s*-\s*(\d{1,18})", normalized_key)):
            indices = self._find_range(int(bounds[1]), int(bounds[2]), origin)
        if not indices and self.must_exist:
            names = format_truncated_list([format_toml(metadata.name) for metadata in self.episode_metadata])
            is_malformed_range = re.fullmatch(r"[\d\W]+", normalized_key) and not id_match
            hint = (
                'Write IDs and inclusive ranges as [3, "10-19"].'
                if is_malformed_range
                else f"It has {names}."
            )
            raise ConfigError(f"{origin}: {self.path} has no episode {format_toml(key)}. {hint}")
        return indices

    def _find_range(self, first: int, last: int, origin: str) -> list[int]:
        """The episodes with IDs from `first` to `last`, inclusive. The IDs may have gaps."""
        if first > last:
            raise ConfigError(f'{origin}: the range "{first}-{last}" is reversed. Write "{last}-{first}".')
        if self.must_exist and self._ids and last > self._ids[-1]:
            raise ConfigError(
                f'{origin}: the range "{first}-{last}" includes its end, but the episode IDs of {self.path} '
                f"are {self._ids[0]} to {self._ids[-1]}."
            )
        episode_ids = self._ids[bisect_left(self._ids, first) : bisect_right(self._ids, last)]
        return sorted(self.find_all_indices(episode_ids, origin))


def find_excluded(config: DatasetConfig, lookup: EpisodeLookup) -> set[int]:
    """The episodes in data.exclude, and those in neither data.episodes nor data.validation_episodes."""
    excluded = lookup.find_all_indices(config.exclude, "data.exclude")
    if config.episodes:
        selected = lookup.find_all_indices(config.episodes, "data.episodes")
        selected |= lookup.find_all_indices(config.validation_episodes or (), "data.validation_episodes")
        excluded |= set(range(len(lookup.episode_metadata))) - selected
    return excluded


def apply_labels(config: DatasetConfig, lookup: EpisodeLookup) -> list[EpisodeMetadata]:
    """The metadata of all episodes, with the success and validation labels of `config`."""
    episode_metadata = list(lookup.episode_metadata)
    if config.validation_episodes or config.split == ALL_SPLITS:
        validation_indices = lookup.find_all_indices(
            config.validation_episodes or (), "data.validation_episodes"
        )
        episode_metadata = [
            replace(metadata, is_validation=index in validation_indices)
            for index, metadata in enumerate(episode_metadata)
        ]
    entries = [(lookup.find_indices(key, "data.success"), label) for key, label in config.success.items()]
    labels: dict[tuple[int, int], bool] = {}  # By episode index and the size of the entry
    for indices, label in sorted(entries, key=lambda entry: -len(entry[0])):  # The narrowest entry wins.
        for index in indices:
            if labels.setdefault((index, len(indices)), label) != label:
                raise ConfigError(
                    f"data.success: {episode_metadata[index].name} is both true and false. Keep one label."
                )
            episode_metadata[index] = replace(episode_metadata[index], success=label)
    return episode_metadata


def validate_selectors(config: DatasetConfig, lookup: EpisodeLookup) -> None:
    """Raise if an episode list of `config` has an entry that `lookup` rejects."""
    find_excluded(config, lookup)
    apply_labels(config, lookup)


def read_instructions(source: Path | Mapping[str, str] | None, lookup: EpisodeLookup) -> dict[str, str]:
    """Read data.instructions, a CSV file or a table, into a mapping from full episode names."""
    if isinstance(source, Path):
        entries = _read_csv(source)
    else:
        entries = [("data.instructions", key, text) for key, text in (source or {}).items()]
    instructions: dict[str, str] = {}
    for origin, key, text in entries:
        for index in lookup.find_indices(key, origin):
            name = lookup.episode_metadata[index].name
            if instructions.setdefault(name, text) != text:
                raise ConfigError(f"{origin}: {name} already has another instruction. Keep one.")
    return instructions


def _read_csv(file: Path) -> list[tuple[str, str, str]]:
    """The (location, episode, instruction) of each row. Rows with a blank instruction are skipped."""
    text = (content := read_text(file)).lstrip()
    if text.lower().startswith("sep="):  # Excel's separator declaration
        text = text.partition("\n")[2]
    # Spreadsheets use semicolons in locales with a decimal comma.
    separator = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    entries, skipped_line_count = [], content.count("\n") - text.count("\n")
    try:
        header = [cell.strip().lower() for cell in next(reader, [])]
        if any(header.count(name) != 1 for name in CSV_COLUMNS):
            raise ConfigError(
                f"{file}: the first line must name the columns, once each: {','.join(CSV_COLUMNS)}"
            )
        while not header[-1]:
            header.pop()
        for row in reader:
            origin = f"{file}, line {skipped_line_count + reader.line_num}"
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise ConfigError(f'{origin}: too many cells. Double-quote text that contains "{separator}".')
            key, instruction = (dict(zip(header, cells, strict=False)).get(name, "") for name in CSV_COLUMNS)
            if "\n" in instruction:
                raise ConfigError(
                    f"{origin}: an instruction spans several lines. Check for an unclosed quote."
                )
            if key and len(cells) <= header.index("instruction"):
                raise ConfigError(f'{origin}: too few cells. Separate them with "{separator}".')
            if instruction:
                entries.append((origin, key, instruction))
    except csv.Error as error:
        raise ConfigError(
            f"{file}, line {skipped_line_count + reader.line_num}: not valid CSV ({error})."
        ) from None
    return entries
