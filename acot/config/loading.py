"""The top-level config, and loading it from TOML, a template or a mapping, with overrides."""

import os
import warnings
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli
from pydantic import PrivateAttr, ValidationError

from acot.config.data import DataConfig, DatasetConfig, MixedDatasetConfig
from acot.config.fields import PATH_HINT, ConfigSection
from acot.config.model import ModelConfig
from acot.config.synonyms import KEYS_BY_SYNONYM
from acot.config.templates import list_templates
from acot.config.train import AugmentConfig, TrainConfig
from acot.errors import ConfigError, suggest_choice
from acot.utils.arguments import PathArgument, parse_path, validate_list, validate_type
from acot.utils.filesystem import expand_user
from acot.utils.hub import is_remote

MAX_CONFIG_BYTES = 1_000_000


class Config(ConfigSection):
    """A training config."""

    data: DataConfig = DataConfig()
    """The training data and its preprocessing."""
    model: ModelConfig = ModelConfig()
    """The architecture."""
    augment: AugmentConfig = AugmentConfig()
    """Image augmentation."""
    train: TrainConfig = TrainConfig()
    """The optimizer, the schedule, checkpointing and execution."""
    _overridden_keys: frozenset[str] = PrivateAttr(frozenset())

    @property
    def overridden_keys(self) -> frozenset[str]:
        """The keys that --set provided, such as train.steps."""
        return self._overridden_keys


SECTIONS = (("data", DataConfig), ("model", ModelConfig), ("augment", AugmentConfig), ("train", TrainConfig))
CONFIG_KEYS = [f"{name}.{key}" for name, section in SECTIONS for key in section.model_fields]
PATH_KEYS = ("data.path", "data.instructions", "data.cache", "train.out", "train.start", "train.tokenizer")
TEXT_KEYS = (*PATH_KEYS, "data.instruction")
# Each key on the left has no effect while the one on the right is set.
SHADOWED_BY = {
    "train.epochs": "train.steps",
    "train.warmup_fraction": "train.warmup_steps",
    "model.action_seconds": "model.action_horizon",
    "model.reference_seconds": "model.reference_stride",
}
# One message per union-typed key. pydantic would report each member of the union separately.
UNION_DESCRIPTIONS = {
    "relative": 'true, false or a list of action names, indices and ranges such as "0-5"',
    "cameras": 'a list of cameras, or a table of new names such as { front = "cam_high" }',
    "color_order": '"rgb", "bgr", or a table of them by camera',
    "rotate": "0, 90, 180, 270, -90, or a table of them by camera",
    **dict.fromkeys(
        ("episodes", "exclude", "validation_episodes"),
        'a list of episode IDs, ranges and names, such as [3, "10-19", "episode_7.hdf5"]',
    ),
    "success": 'a table of labels by episode, such as { 3 = false, "10-19" = true }',
    "instruction_map": 'a table of non-empty instructions, such as { "old text" = "new text" }',
    "camera_lag": "a table of frame counts in [-1000, 1000] by camera, such as { wrist = 3 }",
    "instructions": f"the path of a CSV file, or a table of instructions by episode. {PATH_HINT.rstrip('.')}",
    **dict.fromkeys(("state_dims", "action_dims"), 'a list of names, indices and ranges such as "0-5"'),
}


ConfigSource = PathArgument | Mapping[str, Any] | Config
Overrides = Mapping[str, Any] | Sequence[str]


def load_config(file: ConfigSource, overrides: Overrides = ()) -> Config:
    """Load a training config.

    Args:
        file: A TOML file, whose paths are relative to its directory. Or a template's name, a mapping of
            settings or a `Config`, whose paths are relative to the working directory.
        overrides: A mapping of settings, or `KEY=VALUE` strings as for `--set`. Paths in them are relative to
            the working directory. A mapping is nested, or has keys such as "train.steps".

    Returns:
        The validated config, with absolute paths.

    Raises:
        ConfigError: The file is missing or invalid, or an override is invalid or has no effect.
    """
    if isinstance(overrides, Mapping):
        override_label, override_values = "overrides", _flatten_settings("overrides", overrides)
    else:
        validate_list("overrides", overrides, str, "KEY=VALUE strings, or a mapping")
        override_label, override_values = "--set", dict(map(parse_override, overrides))
    path, tables = _read_tables(file)
    config = build_config(path, tables, override_values, override_label=override_label)
    _validate_overrides(config, override_values, override_label)
    earlier_keys = file.overridden_keys if isinstance(file, Config) else frozenset()
    config._overridden_keys = earlier_keys | frozenset(override_values)
    return config


def _read_tables(source: ConfigSource) -> tuple[Path, dict[str, Any]]:
    """The tables, and a path that names them in errors. Their paths are relative to its parent."""
    if isinstance(source, Config):
        return Path("config"), source.model_dump(exclude_unset=True, warnings=False)
    if isinstance(source, Mapping):
        tables: dict[str, Any] = {}
        for key, value in _flatten_settings("config", source).items():
            section, name = key.split(".")
            tables.setdefault(section, {})[name] = value
        return Path("config"), tables
    validate_type("config", source, str | os.PathLike, "a path, a template's name, a mapping or a Config")
    path = parse_path("config", source)
    if path.suffix or path.name != str(path) or path.is_file():
        return path, read_toml(path)
    templates = {name: read_toml(file) for name, file in list_templates().items()}
    # The others are robot profiles and ablations.
    templates = {
        name: tables for name, tables in templates.items() if set(tables) <= set(Config.model_fields)
    }
    if path.name not in templates:
        raise ConfigError(
            f"{path}: no such config file or training template. {suggest_choice(path.name, templates)}"
        )
    return path, templates[path.name]


def _flatten_settings(label: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Values by key, such as train.steps, from a mapping of such keys and of tables."""
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if key in Config.model_fields:
            table = value.model_dump(exclude_unset=True) if isinstance(value, ConfigSection) else value
            validate_type(f"{label}['{key}']", table, Mapping, "a mapping of settings")
            values |= {f"{key}.{name}": setting for name, setting in table.items()}
        else:
            values[str(key)] = value
    for key in values:
        if key not in CONFIG_KEYS:
            raise ConfigError(f"{label}: {_describe_unknown_key(key)}")
    return values


def resolve_config_path(path: Path, config_file: Path, is_override: bool) -> Path:
    return ((Path.cwd() if is_override else config_file.parent) / expand_user(path)).resolve()


def build_config(
    file: Path,
    tables: dict[str, Any],
    overrides: dict[str, Any],
    file_overrides: dict[str, Any] | None = None,
    override_label: str = "--set",
) -> Config:
    """Validate `tables` after applying `file_overrides` (an ablation variant's), then `overrides` (--set)."""
    changes = (file_overrides or {}) | overrides
    settings = dict(tables)
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if isinstance(table := settings.get(section, {}), dict):
            settings[section] = table | {name: value}
            if key in SHADOWED_BY and SHADOWED_BY[key] not in changes:  # The file must not shadow a change.
                settings[section].pop(SHADOWED_BY[key].partition(".")[2], None)
    try:
        resolved = Config.model_validate(settings).model_dump(exclude_unset=True)
    except ValidationError as error:
        sources = dict.fromkeys(overrides, override_label)
        messages = (_format_validation_error(file, sources, details) for details in error.errors())
        raise ConfigError("\n".join(dict.fromkeys(messages))) from None
    resolved.setdefault("train", {}).setdefault("out", TrainConfig().out)
    for key in PATH_KEYS:
        section, name = key.split(".")
        section_table = resolved.get(section, {})
        for table in (section_table, *section_table.get("mix", ())):
            is_override = (key if table is section_table else "data.mix") in overrides
            if isinstance(path := table.get(name), Path) and not is_remote(path):
                table[name] = resolve_config_path(path, file, is_override)
    return Config.model_validate(resolved)


def _validate_overrides(config: Config, overrides: dict[str, Any], label: str) -> None:
    """Raise for a --set key that another setting disables. A file may hold such keys, to be enabled later."""
    causes = {
        key: f"{shadowing_key} is set too"
        for key, shadowing_key in SHADOWED_BY.items()
        if shadowing_key in overrides
    }
    if not config.model.reasoners and overrides.get("model.ear"):
        causes["model.ear"] = "model.reasoners is false"
    if not config.model.reasoners and overrides.get("model.iar") not in ("none", False):
        causes["model.iar"] = "model.reasoners is false"
    if not config.train.lora:
        causes["train.lora_rank"] = "train.lora is empty"
    if not config.train.start:
        causes["train.new_weights_std"] = "train.start is unset"
    for key, value in overrides.items():
        if key in causes:
            raise ConfigError(
                f"{label} {key}={value} has no effect, since {causes[key]}. Change one of them."
            )


def load_dataset_config(
    path: Path,
    source: ConfigSource | DatasetConfig | None,
    instruction: str | None = None,
    overrides: Sequence[str] = (),
) -> DatasetConfig:
    """The config of the dataset at `path`. `source` may also be a mapping of only the [data] settings.

    `overrides` are --set's KEY=VALUE strings, which also replace values of the dataset's [[data.mix]] table.
    """
    changes: dict[str, Any] = {}
    if isinstance(source, DatasetConfig):
        assert not overrides
        config = source
    else:
        settings = {"data": source} if isinstance(source, Mapping) and "data" not in source else source
        data = load_config({} if settings is None else settings, overrides).data
        config = data.get_dataset_config(path)
        for key, _ in map(parse_override, overrides):
            if (name := key.removeprefix("data.")) in DatasetConfig.model_fields:
                changes[name] = getattr(data, name)
            elif key != "data.mix":
                warnings.warn(f"--set {key} has no effect, since only training uses it.", stacklevel=1)
    if instruction is not None:
        changes |= {"instruction": instruction, "instructions": None}
    return config.model_copy(update=changes)


def read_toml(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise ConfigError(f"{file}: no such config file. `acot init tiny` writes one.")
    if (size := file.stat().st_size) > MAX_CONFIG_BYTES:
        raise ConfigError(
            f"{file}: a config must be a TOML file of at most 1 MB, got {size:,} bytes. "
            "`acot init tiny` writes one."
        )
    try:
        text = file.read_text(encoding="utf-8-sig")
        return tomli.loads(text)
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{file}: the values are nested too deeply to be a config.") from None
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:200]
        hint = PATH_HINT if "\\" in line else ""
        raise ConfigError(f"{file}: not valid TOML: {error}\n  {line}\n{hint}".strip()) from None


def parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise ConfigError(f"--set {override}: expected KEY=VALUE, such as train.steps=1000.")
    if key not in CONFIG_KEYS:
        raise ConfigError(f"--set: {_describe_unknown_key(key)}")
    try:
        value = tomli.loads(f"value = {text}")["value"]
    except tomli.TOMLDecodeError:
        return key, text  # The shell removed the quotes.
    return key, text if key in TEXT_KEYS and not isinstance(value, str) else value


def _describe_unknown_key(key: str) -> str:
    """Suggest a key with the same name in another table, then a synonym, then the nearest spelling."""
    normalized_key = key.lower().replace("-", "_")
    section, _, name = normalized_key.rpartition(".")
    if section in CONFIG_KEYS and section != "data.mix":
        entry = f"{section}={{{key.rpartition('.')[2]}=VALUE}}"
        return f"unknown key '{key}'. Set {section} as a whole, such as '{entry}' if it is a table."
    # Spellings are compared without the table's name, which alone would make any two keys similar.
    keys_by_name = {choice.partition(".")[2]: choice for choice in CONFIG_KEYS}
    section_keys = {name: choice for name, choice in keys_by_name.items() if choice == f"{section}.{name}"}
    choices = section_keys or (keys_by_name if section else {table: table for table in Config.model_fields})
    suggestion = (
        KEYS_BY_SYNONYM.get(normalized_key)
        or keys_by_name.get(name)
        or KEYS_BY_SYNONYM.get(name)
        or next((choices[match] for match in get_close_matches(name, choices, n=1)), None)
    )
    hint = f"Did you mean '{suggestion}'?" if suggestion else f"Choose from: {', '.join(choices.values())}."
    return f"unknown key '{key}'. {hint}"


def _format_validation_error(file: Path, sources: dict[str, str], details: Any) -> str:
    """`sources` names the origin of each key that is not from `file`."""
    location, error_type = details["loc"], details["type"]
    key, name = ".".join(map(str, location[:2])), str(location[:2][-1])
    source = sources.get(key, file)
    if key == "data.mix" and len(location) > 3:
        name = location[3]
        key = f"{name} in [[data.mix]] table {location[2] + 1}"
        if error_type == "extra_forbidden":
            choices = MixedDatasetConfig.model_fields
            synonym = KEYS_BY_SYNONYM.get(name, "").removeprefix("data.")
            hint = suggest_choice(synonym if synonym in choices else name, choices)
            return f"{source}: unknown key {key}. {hint}"
        if error_type == "missing":
            return f"{source}: {key} is missing."
    elif key == "data.mix":
        return f"{source}: data.mix must be an array of tables. Write [[data.mix]] above each dataset."
    if error_type == "extra_forbidden":
        return f"{source}: {_describe_unknown_key(key)}"
    if error_type == "model_type":
        return f"{source}: {key} must be a table. Write [{key}] on a separate line."
    if name in UNION_DESCRIPTIONS:
        return f"{source}: {key} should be {UNION_DESCRIPTIONS[name]}."
    value = f" = {details['input']!r:.80}" if "." in key else ""
    return f"{source}: {key}{value}: {details['msg'].removeprefix('Value error, ')}."
