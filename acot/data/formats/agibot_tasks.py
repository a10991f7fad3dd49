"""AgiBot World's task_info files, which contain the instructions."""

import json
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt

from acot.data.decoding import read_text, translate_json_errors
from acot.errors import DatasetError


class _Segment(BaseModel):
    start_frame: NonNegativeInt
    end_frame: NonNegativeInt  # Exclusive
    action_text: str


class _Labels(BaseModel):
    action_config: list[_Segment] = []


class _Entry(BaseModel):
    # AgiBot also uses the misspelled key "lable_info".
    label_info: _Labels | None = Field(None, validation_alias=AliasChoices("label_info", "lable_info"))


class TaskInfo:
    """One task's entries by episode id; empty if `file` is None. An entry is validated on first use."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.entries: dict[str, dict[str, Any]] = {}
        if file:
            with translate_json_errors(file):
                entries = json.loads(read_text(file))
            if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
                raise DatasetError(f"{file}: not a list of episodes. Copy the file again.")
            self.entries = {str(entry.get("episode_id")): entry for entry in entries}
        names = {_get_task_name(entry) for entry in self.entries.values()} - {""}
        self._common_name = names.pop() if len(names) == 1 else ""

    def get_labels(
        self, episode_id: str, frame_count: int, use_segments: bool
    ) -> tuple[list[str], list[range]]:
        """Return each frame's instruction and each segment's frames. The task name is the default."""
        entry = self.entries.get(episode_id, {})
        instructions = [_get_task_name(entry) or self._common_name] * frame_count
        if not (use_segments and self.file):
            return instructions, []
        with translate_json_errors(self.file):
            segments = (_Entry.model_validate(entry).label_info or _Labels()).action_config
        subtasks = [range(frame_count)[segment.start_frame : segment.end_frame] for segment in segments]
        for segment, frames in zip(segments, subtasks, strict=True):
            if text := segment.action_text.strip():
                instructions[frames.start : frames.stop] = [text] * len(frames)
        return instructions, subtasks


def _get_task_name(entry: dict[str, Any]) -> str:
    return str(entry.get("task_name") or "").strip()
