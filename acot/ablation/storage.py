"""An ablation's directory. Every file is written atomically, so an existing file is complete."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acot.ablation.config import PER_RUN_KEYS, Variant
from acot.checkpoints.manifest import RunInputs, get_checkpoint_directory
from acot.config.train import EXECUTION_KEYS
from acot.errors import AcotError, format_truncated_list
from acot.evaluation.summary import Outcome
from acot.utils.filesystem import write_text
from acot.utils.hub import is_remote

# These keys are not compared with the stored record.
IGNORED_KEYS = {*PER_RUN_KEYS, *EXECUTION_KEYS}


def read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if `path` does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise AcotError(f"{path}: the file is corrupt. Delete it, and run the ablation again.") from None


def write_json(path: Path, content: Mapping[str, object]) -> None:
    write_text(path, json.dumps(content, indent=1, default=str))


def get_variant_directory(output_directory: Path, name: str) -> Path:
    return output_directory / "variants" / name


def get_record_path(output_directory: Path, name: str) -> Path:
    """The record holds the settings, data digest and step count that the variant's runs were trained with."""
    return get_variant_directory(output_directory, name) / "variant.json"


@dataclass(frozen=True)
class AblationRun:
    """The run directory of one variant and seed, which also holds its evaluations."""

    directory: Path

    @classmethod
    def from_variant(cls, output_directory: Path, variant: str, seed: int) -> "AblationRun":
        return cls(get_variant_directory(output_directory, variant) / f"seed-{seed}")

    @property
    def cpu_time_path(self) -> Path:
        return self.directory / "cpu-time.json"

    def read_cpu_seconds(self) -> float:
        return read_json(self.cpu_time_path).get("seconds", 0.0)

    def has_checkpoint(self, step: int) -> bool:
        return get_checkpoint_directory(self.directory, step).exists()

    def get_evaluation_path(self, suite: str, scene_seed: int) -> Path:
        return self.directory / f"eval-{suite}-{scene_seed}.json"

    def read_outcomes(self, suite: str, scene_seed: int) -> list[Outcome]:
        return read_json(self.get_evaluation_path(suite, scene_seed)).get("outcomes", [])

    def read_episode_errors(self, key: str, scene_seed: int) -> dict[str, float]:
        """The action RMSE by episode fingerprint. `key` is a HeldOutSet's."""
        episodes = read_json(self.get_evaluation_path(key, scene_seed)).get("by_episode", [])
        return {episode["fingerprint"]: episode["action_rmse"] for episode in episodes}

    def discard_evaluations(self) -> None:
        for path in self.directory.glob("eval-*.json"):
            if not path.match("eval-validation-*"):  # The trainer wrote those, for earlier checkpoints.
                path.unlink()

    def discard_stale_evaluations(self, conditions: dict[str, str]) -> None:
        """Delete outcomes of other weights or another simulator, so that they never mix with new ones."""
        for path in self.directory.glob("eval-*.json"):
            stored = read_json(path)
            if any(stored.get(key, value) != value for key, value in conditions.items()):
                path.unlink()


def resolve_variant_record(
    output_directory: Path,
    variant: Variant,
    metadata: dict[str, Any],
    episodes_digest: str,
    inputs: RunInputs,
) -> dict[str, Any]:
    """Return the stored record if the variant is unchanged, or a new one if it has no results. Else raise.

    Paths are stored relative to `output_directory`, so that a project can be moved.
    """
    config_json = json.dumps(
        variant.config.model_dump(),
        default=lambda path: str(path) if is_remote(path) else os.path.relpath(path, output_directory),
    )
    settings = _flatten_config(json.loads(config_json)) | {"ablate.cpu_minutes": variant.cpu_minutes}
    # On a CPU, only train.compile = true compiles, which changes how many steps fit in ablate.cpu_minutes.
    settings["train.compile"] = variant.config.train.compile is True
    if variant.cpu_minutes:
        del settings["train.steps"]
    record = {"settings": settings, "episodes": episodes_digest, "inputs": inputs.model_dump()} | metadata
    directory = get_variant_directory(output_directory, variant.name)
    has_results = any([*directory.glob("seed-*/checkpoints/step-*"), *directory.glob("seed-*/eval-*.json")])
    hint = f"Rename the variant, choose another ablate.out, or delete {directory}."
    if not (stored := read_json(get_record_path(output_directory, variant.name))):
        if has_results:
            raise AcotError(f"its variant.json is missing, so the settings of its runs are unknown. {hint}")
        return record
    if not isinstance(stored, dict) or not stored.keys() >= {"settings", "episodes", "parameters", "steps"}:
        raise AcotError(f"{get_record_path(output_directory, variant.name)} was not written by acot. {hint}")
    stored_settings = stored["settings"]
    explicit_settings = _flatten_config(variant.config.model_dump(exclude_unset=True))
    changes = [
        f"{key} was {json.dumps(stored_settings[key]) if key in stored_settings else 'unset'}"
        for key, value in settings.items()
        # An older record may lack a key, which counts as changed only if it is set explicitly.
        if (
            _drop_nulls(stored_settings[key]) != _drop_nulls(value)
            if key in stored_settings
            else key in explicit_settings
        )
    ]
    changes += ["the training episodes have changed"] * (stored["episodes"] != episodes_digest)
    if "inputs" in stored:  # acot 0.3.0 did not store this key.
        changes = changes or RunInputs(**stored["inputs"]).find_changes(inputs)
    if not changes and stored["parameters"] != metadata["parameters"]:
        changes = ["the parameter count has changed"]
    if changes and has_results:
        raise AcotError(f"it has changed since it was trained: {format_truncated_list(changes)}. {hint}")
    return record if changes else stored


def _drop_nulls(value: Any) -> Any:
    """Remove the unset keys from a list of tables, such as data.mix."""
    if isinstance(value, list):
        return list(map(_drop_nulls, value))
    return (
        {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
    )


def _flatten_config(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    pairs = ((f"{name}.{key}", value) for name, table in sections.items() for key, value in table.items())
    return {key: value for key, value in pairs if key not in IGNORED_KEYS}
