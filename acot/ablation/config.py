"""An ablation's config file: a training config, an [ablate] table, and the variants."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tomli
from pydantic import Field, ValidationError

from acot.config import Config
from acot.config.fields import ConfigPath, ConfigSection, Integer, Name, Names, NonNegativeFloat
from acot.config.loading import build_config, parse_override, read_toml, resolve_config_path
from acot.envs.built_in import get_built_in_env_class
from acot.errors import AcotError, ConfigError, suggest_choice

if TYPE_CHECKING:
    from acot.ablation.held_out import HeldOutSet

MAX_RUN_COUNT = 1000
VARIANT_NAME_PATTERN = re.compile(r"[^\W_][\w+.-]{0,59}")  # The name is also a directory name.
PER_RUN_KEYS = {"train.seed": "ablate.seeds", "train.out": "ablate.out", "train.device": "ablate.devices"}

Seed = Annotated[Integer, Field(ge=0, lt=2**63)]
EpisodeCount = Annotated[Integer, Field(ge=2, le=1_000_000)]


class AblateConfig(ConfigSection):
    """The [ablate] table."""

    out: ConfigPath = Path("runs/ablation")
    """The output directory for the runs and the reports."""
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field([0, 1, 2])
    """The values of `train.seed`: each variant is trained once per seed, up to 1,000 runs in total."""
    suites: list[Name] = Field(["long", "robust"])
    """The built-in suites on which each run's last checkpoint is evaluated; `[]` scores the open-loop error
    on held-out episodes instead, which is also the default for data that these suites cannot run."""
    episodes: EpisodeCount | dict[str, EpisodeCount] = 200
    """The number of evaluation episodes per run and suite, as an integer or a table by suite."""
    scene_seed: Seed = 0
    """The seed of the scenes, as in `acot eval --seed`; select a variant on one and report on another."""
    baseline: Name | None = None
    """The variant that the others are compared with, by default the first."""
    devices: Name | Names | None = None
    """Where runs execute, by default `train.device`: "auto", "cuda" or "cpu" starts one process per GPU or
    core, and a list starts one per entry, with one thread per CPU process."""
    cpu_minutes: Annotated[NonNegativeFloat, Field(le=1e6)] = 0
    """The CPU time budget per run, which gives variants equal time instead of equal steps; 0 disables it."""

    def get_episode_count(self, suite: str) -> int:
        return self.episodes[suite] if isinstance(self.episodes, dict) else self.episodes


EXPECTED_FORMATS = {
    "seeds": "a list of non-negative integers, such as [0, 1, 2]",
    "suites": 'a list of names, such as ["long", "robust"], or [] for the held-out episodes',
    "episodes": "an integer from 2 to 1,000,000, or a table of such integers by suite",
    "devices": '"auto", "cpu", "cuda", or a list with one entry per process, such as ["cuda:0", "cuda:1"]',
}


@dataclass(frozen=True)
class Variant:
    name: str
    changes: dict[str, Any]  # Config overrides by dotted key, such as model.iar
    config: Config
    cpu_minutes: float  # 0 if the config sets the step count


@dataclass(frozen=True)
class Ablation:
    config: AblateConfig
    variants: list[Variant]
    baseline: str
    devices: str | list[str]
    held_out_sets: Sequence["HeldOutSet"] = ()  # Without suites, the runner selects them from the data.


def load_ablation(path: Path, overrides: Sequence[str] = ()) -> Ablation:
    """`overrides` set ablate.KEY, variants.NAME.KEY or a base key. Variant keys override base keys."""
    base_tables = read_toml(path)
    ablate_table, variant_tables = base_tables.pop("ablate", None), base_tables.pop("variants", None)
    if not isinstance(ablate_table, dict) or not isinstance(variant_tables, dict) or not variant_tables:
        raise ConfigError(
            f"{path}: an ablation needs an [ablate] table, and a [variants.NAME] table for each variant. "
            "`acot init ablate-modules` writes an example."
        )
    changes = {
        name: _flatten_variant_table(path, name, variant_table)
        for name, variant_table in variant_tables.items()
    }
    variant_overrides: dict[str, dict[str, Any]] = {name: {} for name in changes}
    ablate_overrides: dict[str, Any] = {}
    base_overrides: dict[str, Any] = {}
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if key.startswith("ablate."):
            ablate_overrides[key.removeprefix("ablate.")] = _parse_ablate_value(key, text)
        elif key.startswith("variants."):
            name, *setting = key.removeprefix("variants.").rsplit(".", 2)
            if name not in variant_overrides:
                raise ConfigError(
                    f"--set: there is no variant '{name}'. {suggest_choice(name, variant_overrides)}"
                )
            variant_overrides[name].update([parse_override(f"{'.'.join(setting)}={text}")])
        else:
            base_overrides.update([parse_override(override)])
    ablate_config = _build_ablate_config(path, ablate_table, ablate_overrides)
    _validate_ablation(path, ablate_config, list(changes))
    _reject_per_run_keys("--set", base_overrides)
    if ablate_config.cpu_minutes and "train.steps" in base_overrides:
        raise ConfigError(
            "--set train.steps conflicts with ablate.cpu_minutes. Add --set ablate.cpu_minutes=0."
        )

    base_config = build_config(path, base_tables, base_overrides)
    variants = []
    for name, variant_changes in changes.items():
        try:
            _reject_per_run_keys(path, variant_changes | variant_overrides[name])
            inherited_overrides = {
                key: value for key, value in base_overrides.items() if key not in variant_changes
            }
            config = build_config(
                path, base_tables, inherited_overrides | variant_overrides[name], variant_changes
            )
        except AcotError as error:
            raise ConfigError(f"Variant '{name}': {error}") from None
        variant_changes = variant_changes | variant_overrides[name]
        variants.append(
            Variant(
                name,
                variant_changes,
                config,
                0 if "train.steps" in variant_changes else ablate_config.cpu_minutes,
            )
        )
    devices = ablate_config.devices or base_config.train.device
    return Ablation(ablate_config, variants, ablate_config.baseline or variants[0].name, devices)


def _parse_ablate_value(key: str, text: str) -> Any:
    if key not in ("ablate.out", "ablate.baseline") or text.startswith(("'", '"')):
        with suppress(tomli.TOMLDecodeError):
            return tomli.loads(f"value = {text}")["value"]
    if text.startswith("[") and text.endswith("]"):  # The shell removed the quotes.
        return [item.strip() for item in text[1:-1].split(",")]
    return text


def _flatten_variant_table(path: Path, name: str, table: Any) -> dict[str, Any]:
    if not VARIANT_NAME_PATTERN.fullmatch(name) or not isinstance(table, dict):
        raise ConfigError(
            f"{path}: '{name:.80}' is not a valid variant. Write [variants.NAME], with up to 60 letters, "
            "digits and + - _ . in the name."
        )
    changes: dict[str, Any] = {}
    for section, value in table.items():
        if isinstance(value, dict) and "." not in section:
            changes |= {f"{section}.{key}": item for key, item in value.items()}
        elif "." in section:
            changes[section] = value
        else:
            raise ConfigError(
                f"{path}: in [variants.{name}], the key '{section}' needs a table prefix, as in model.iar."
            )
    return changes


def _build_ablate_config(path: Path, table: dict[str, Any], overrides: dict[str, Any]) -> AblateConfig:
    try:
        config = AblateConfig.model_validate(table | overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        key, cause = str(first_error["loc"][0]), first_error["msg"].removeprefix("Value error, ")
        origin = "--set" if key in overrides else path
        if first_error["type"] == "extra_forbidden":
            raise ConfigError(
                f"{origin}: unknown key 'ablate.{key}'. {suggest_choice(key, AblateConfig.model_fields)}"
            ) from None
        cause = (
            f" should be {EXPECTED_FORMATS[key]}"
            if key in EXPECTED_FORMATS
            else f" = {first_error['input']!r:.80}: {cause}"
        )
        raise ConfigError(f"{origin}: ablate.{key}{cause}.") from None
    return config.model_copy(update={"out": resolve_config_path(config.out, path, "out" in overrides)})


def _validate_ablation(path: Path, config: AblateConfig, names: list[str]) -> None:
    if (run_count := len(names) * len(config.seeds)) > MAX_RUN_COUNT:
        raise ConfigError(
            f"{path}: an ablation has at most {MAX_RUN_COUNT} runs, got {run_count}. "
            "Use fewer variants or seeds."
        )
    if len({name.casefold() for name in names}) < len(names):
        raise ConfigError(
            f"{path}: two variant names differ only in case, so their directories could collide."
        )
    for key, values in (("seeds", config.seeds), ("suites", config.suites)):
        if len(set(values)) < len(values):
            raise ConfigError(f"{path}: ablate.{key} contains a duplicate: {values}.")
    for suite in config.suites:
        try:
            get_built_in_env_class(suite)
        except AcotError as error:
            raise ConfigError(f"{path}: ablate.suites: {error}") from None
        if isinstance(config.episodes, dict) and suite not in config.episodes:
            raise ConfigError(f"{path}: ablate.episodes has no entry for the suite '{suite}'.")
    if config.baseline and config.baseline not in names:
        hint = suggest_choice(config.baseline, names)
        raise ConfigError(f"{path}: ablate.baseline: there is no variant '{config.baseline}'. {hint}")


def _reject_per_run_keys(origin: object, changes: dict[str, Any]) -> None:
    for key in changes.keys() & PER_RUN_KEYS.keys():
        raise ConfigError(f"{origin}: {key} is set per run. Set {PER_RUN_KEYS[key]} instead.")
