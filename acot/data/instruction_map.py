"""Replacing stored instructions by data.instruction_map."""

from collections.abc import Mapping, Sequence

from acot.data.columns import format_toml
from acot.errors import format_truncated_list
from acot.types import DatasetProblem


class InstructionMap:
    """Matches whole instructions, ignoring differences in whitespace. A replacement is not mapped again."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = {_normalize_whitespace(old): new for old, new in replacements.items()}
        self._unused_keys = set(self._replacements)

    def replace_instructions(self, instructions: Sequence[str]) -> Sequence[str]:
        if not self._replacements:
            return instructions
        keys = {text: _normalize_whitespace(text) for text in set(instructions)}
        self._unused_keys.difference_update(keys.values())
        return [self._replacements.get(keys[text], text) for text in instructions]

    def find_unused_keys(self) -> list[DatasetProblem]:
        """A warning about the keys that have matched no instruction so far, such as misspelled ones."""
        keys = format_truncated_list(sorted(map(format_toml, self._unused_keys)))
        message = f"data.instruction_map: no episode uses the stored instruction {keys}."
        return [DatasetProblem("warning", message, code="settings")] if keys else []


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())
