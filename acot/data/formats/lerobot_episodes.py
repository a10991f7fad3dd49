"""Locating each LeRobot episode's table rows and video clips."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from acot.data.formats.lerobot_meta import LeRobotMetadata
from acot.data.formats.lerobot_tables import EpisodeRows, join_rows, locate_episodes
from acot.errors import AcotError, format_truncated_list


class EpisodeIndex:
    """`entries`, `rows` and `errors` are keyed by episode ID. An episode without rows has an error."""

    def __init__(self, path: Path, meta: LeRobotMetadata, video_keys: list[str]) -> None:
        self._path, self._meta = path, meta
        self.entries, self.errors = meta.read_entries(video_keys)
        self.ids = sorted({*self.entries, *self.errors})
        self.rows: dict[int, EpisodeRows] = {}
        self.warnings: list[str] = []
        self._locate_rows()
        for key in video_keys:
            self._set_clip_boundaries(key)

    def _locate_rows(self) -> None:
        """In v3.0, search every table by episode_index, as LeRobot does: data/file_index may be stale."""
        has_shared_files, entries = self._meta.has_shared_files, self.entries
        episode_by_file = {entry.data_file: episode_id for episode_id, entry in entries.items()}
        parts_by_episode: dict[int, list[EpisodeRows]] = defaultdict(list)
        file_errors, unlisted = {}, []
        for file in sorted({*episode_by_file, *self._path.glob("data/*/[!.]*.parquet")}):
            if not has_shared_files and file not in episode_by_file:
                unlisted.append(str(file.relative_to(self._path)))
                continue
            file_episode_id = None if has_shared_files else episode_by_file[file]
            try:
                for episode_id, part in locate_episodes(file, self._meta.info.fps, file_episode_id).items():
                    parts_by_episode[episode_id].append(part)
            except AcotError as error:
                file_errors[file] = str(error)
        duplicates: list[str] = []
        for episode_id, entry in entries.items():
            parts = parts_by_episode[episode_id]
            rows = join_rows(parts) if parts else None
            if rows is None and parts:
                duplicates.append(f"episode {episode_id}")
                rows = next((part for part in parts if part.file == entry.data_file), None)
            if rows and rows.order_error:
                self.errors[episode_id] = str(rows.create_error(rows.order_error))
            elif rows and rows.count:
                self.rows[episode_id] = rows
            else:
                self.errors[episode_id] = file_errors.get(
                    entry.data_file, f"{entry.data_file}: episode {episode_id} has no frames. Copy it again."
                )
        for message in file_errors.values():
            if message not in self.errors.values():
                self.warnings.append(f"{message} It is skipped.")
        if duplicates:
            names = format_truncated_list(duplicates)
            self.warnings.append(
                f"several tables have rows of {names}. The table listed under meta/ is used."
            )
        unlisted += [
            f"episode {episode_id}"
            for episode_id in parts_by_episode
            if episode_id not in entries and episode_id not in self.errors
        ]
        if unlisted:
            self.warnings.append(
                f"episodes not listed under meta/ are skipped: {format_truncated_list(unlisted)}."
            )

    def _set_clip_boundaries(self, key: str) -> None:
        """End each clip of a shared video at the start of the next. An overlap invalidates both."""
        period = 1 / (self._meta.info.fps or 100)
        entries = sorted(
            self.entries.values(), key=lambda entry: (entry.clips[key].file, entry.clips[key].start)
        )
        for entry, next_entry in pairwise(entries):
            clip, next_clip = entry.clips[key], next_entry.clips[key]
            if clip.file != next_clip.file:
                continue
            entry.clips[key] = replace(clip, next_start=next_clip.start)
            rows = self.rows.get(entry.episode_id)
            if rows and next_clip.start < min(clip.end, clip.start + rows.count * period) - period / 2:
                message = (
                    f"{entry.metadata_file}: episodes {entry.episode_id} and {next_entry.episode_id} overlap "
                    f"in {clip.file}. Correct their from_timestamp and to_timestamp."
                )
                self.errors |= dict.fromkeys((entry.episode_id, next_entry.episode_id), message)
