"""The settings of a resumed run: the stored ones, with the user's explicit changes applied and recorded."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from acot.checkpoints.manifest import SETTINGS_FILE, get_checkpoint_directory, list_saved_steps
from acot.config import CONFIG_KEYS, Config, TrainConfig
from acot.config.loading import SHADOWED_BY
from acot.config.train import EVAL_SCENE_KEYS, EXECUTION_KEYS
from acot.errors import CheckpointError, ConfigError
from acot.training.checkpointing import ResumeCheckpoint
from acot.training.run_config import read_relocated_settings, reject_stored_import
from acot.training.run_directory import CHANGES_FILE, read_metrics
from acot.utils.filesystem import write_text

logger = logging.getLogger(__name__)

PRETRAINED_KEYS = {"train.start", "train.tokenizer"}
# These are validated against the checkpoint or depend on the machine, so they are not hyperparameters.
VERIFIED_KEYS = PRETRAINED_KEYS | {"train.precision", "train.compile", "train.parallel"}
HYPERPARAMETER_KEYS = (
    {key for key in CONFIG_KEYS if key.startswith(("train.", "augment.", "data.sample", "data.held_out"))}
    - EXECUTION_KEYS
    - VERIFIED_KEYS
)
# These have no effect after step 0.
INITIALIZATION_KEYS = {
    "train.new_weights_std",
    "train.recompute_statistics",
    "data.unwrap_rotations",
    "data.held_out",
}


class SettingChange(BaseModel):
    step: int  # The value applies to the steps after this one.
    key: str
    previous_value: Any
    value: Any

    def __str__(self) -> str:
        return f"{self.key} from {json.dumps(self.previous_value)} to {json.dumps(self.value)}"


class SettingsHistory(BaseModel):
    model_config = ConfigDict(extra="forbid")

    overridden_keys: list[str] = []  # Keys from an earlier --set, which take precedence over the file
    changes: list[SettingChange] = []


def flatten_config(config: Config, exclude_unset: bool = False) -> dict[str, Any]:
    """JSON values by key, such as train.steps."""
    tables = config.model_dump(mode="json", exclude_unset=exclude_unset)
    return {f"{section}.{name}": value for section, table in tables.items() for name, value in table.items()}


def restore_settings(config: Config, resume: bool) -> tuple[Config, SettingsHistory]:
    """The config to train with. Precedence: --set, an earlier --set, the file, the stored settings."""
    run_directory, overridden_keys = config.train.out, config.overridden_keys - {"train.out"}
    if not resume or (stored_config := read_relocated_settings(run_directory)) is None:
        return config, SettingsHistory(overridden_keys=sorted(overridden_keys))
    history, steps = _read_history(run_directory), list_saved_steps(run_directory)
    previous_keys = set(history.overridden_keys)
    if steps and ResumeCheckpoint(get_checkpoint_directory(run_directory, steps[-1])).manifest.inputs is None:
        previous_keys |= HYPERPARAMETER_KEYS  # Before format 4, any of them may have come from --set.
    previous_keys -= {SHADOWED_BY.get(key) for key in overridden_keys}

    stored_values, values = flatten_config(stored_config), flatten_config(config, exclude_unset=True)
    stored_values |= flatten_config(stored_config, exclude_unset=True)  # [[data.mix]] tables inherit keys.
    derived_keys = {SHADOWED_BY[key] for key in SHADOWED_BY.keys() & values.keys()}
    omitted_keys = HYPERPARAMETER_KEYS - values.keys() - derived_keys if steps else set()
    previous_derived_keys = {SHADOWED_BY[key] for key in SHADOWED_BY.keys() & previous_keys - overridden_keys}
    requested_values = flatten_config(config) | values
    for key in sorted(
        stored_values.keys() & (previous_keys | previous_derived_keys | omitted_keys) - overridden_keys
    ):
        if stored_values[key] != requested_values[key] and key not in derived_keys:
            logger.info(
                "Keeping the run's %s = %s. --set %s=VALUE changes it.",
                key,
                json.dumps(stored_values[key]),
                key,
            )
            reject_stored_import(run_directory, key, stored_values[key])
        # After step 0, train.start is not read. It is validated only if the user still provides it.
        values[key] = None if steps and key in PRETRAINED_KEYS else stored_values[key]
    history.overridden_keys = sorted(previous_keys | overridden_keys)
    return _build_config(values | {"train.out": run_directory}), history


def restore_pretrained_paths(config: TrainConfig) -> TrainConfig:
    """Fill in the stored train.start and train.tokenizer if a resumed run omits them."""
    stored = read_relocated_settings(config.out)
    if stored is None:
        return config
    start, tokenizer = config.start or stored.train.start, config.tokenizer or stored.train.tokenizer
    return config.model_copy(update={"start": start, "tokenizer": tokenizer})


def find_changes(config: Config, step: int) -> list[SettingChange]:
    """Compare a resolved config with the stored one. Raise for a change that cannot take effect."""
    run_directory = config.train.out
    if (stored_config := read_relocated_settings(run_directory)) is None:
        return []
    stored = flatten_config(stored_config)
    changes = [
        SettingChange(step=step, key=key, previous_value=stored[key], value=value)
        for key, value in flatten_config(config).items()
        if value != stored[key] and key != "train.out" and not (step and key.startswith("model."))
    ]
    for change in changes:
        is_tokenizer_changed = change.key == "train.tokenizer" and (
            Path(change.value or "").name != Path(change.previous_value or "").name  # It may have been moved.
        )
        if step and (change.key in INITIALIZATION_KEYS or is_tokenizer_changed):
            raise ConfigError(
                f"{run_directory}: cannot change {change} at step {step}, because it applies only to a new "
                "run. Restore the value, or set train.out to another directory."
            )
        if change.key in EVAL_SCENE_KEYS and _has_success_rates(run_directory):
            raise ConfigError(
                f"{run_directory}: cannot change {change}, because @best would compare success rates on "
                "different scenes. Restore the value, or set train.eval_every = 0 to stop evaluating."
            )
        if step >= config.train.steps and change.key in HYPERPARAMETER_KEYS - {"train.steps"}:
            raise ConfigError(
                f"{run_directory}: cannot change {change}, because the run is finished at step {step}. "
                "Increase train.steps, or set train.out to another directory."
            )
    return changes


def write_history(run_directory: Path, history: SettingsHistory) -> None:
    if history.overridden_keys or history.changes or (run_directory / CHANGES_FILE).exists():
        write_text(run_directory / CHANGES_FILE, history.model_dump_json(indent=2))


def _has_success_rates(run_directory: Path) -> bool:
    return any("validation_success_rate" in metrics for metrics in read_metrics(run_directory))


def _read_history(run_directory: Path) -> SettingsHistory:
    try:
        return SettingsHistory.model_validate_json((run_directory / CHANGES_FILE).read_bytes())
    except FileNotFoundError:
        return SettingsHistory()
    except ValidationError:
        raise CheckpointError(
            f"{run_directory / CHANGES_FILE}: corrupt, or not written by acot. Move it elsewhere."
        ) from None


def _build_config(values: dict[str, Any]) -> Config:
    tables: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        tables.setdefault(section, {})[name] = value
    try:
        return Config.model_validate(tables)
    except ValidationError as error:
        raise ConfigError(
            f"{values['train.out'] / SETTINGS_FILE}: the config conflicts with a value that the run received "
            f"from --set: {error.errors()[0]['msg'].removeprefix('Value error, ')}. Restore the config."
        ) from None
