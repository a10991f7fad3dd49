"""The held-out episodes that score an ablation without suites: the baseline's, for every variant."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from acot.checkpoints.manifest import Ancestry
from acot.codec.codec import Codec
from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.config import DataConfig, DatasetConfig
from acot.data.dataset import Dataset, open_dataset
from acot.data.episode_selectors import EPISODE_SELECTOR_KEYS
from acot.data.split import find_untrained
from acot.data.validation import EpisodeSummary, validate_dataset
from acot.errors import ConfigError
from acot.utils.hub import format_uri

logger = logging.getLogger(__name__)

MIN_EPISODE_COUNT = 2  # An interval needs a variance.
# These come from the baseline, so that every variant is scored on the same frames.
BASELINE_KEYS = {*EPISODE_SELECTOR_KEYS, "split", "keep_failed", "trim_idle"} - {"instructions"}


@dataclass(frozen=True)
class VariantData:
    """The part of a variant's training setup that its evaluation depends on."""

    config: DataConfig
    codecs: list[Codec]  # One per embodiment
    ancestry: Ancestry  # Includes the variant's own training episodes


@dataclass(frozen=True)
class HeldOutSet:
    """The episodes of one dataset on which no variant is trained."""

    name: str  # The dataset's path, and its index in a mix that repeats the path
    mix_index: int
    fingerprints: list[str]
    actions_per_chunk: int  # The shortest chunk of all variants, since later actions have larger errors
    data_configs: dict[str, DatasetConfig]  # By variant. Each selects only these episodes.

    @property
    def key(self) -> str:
        """Names the stored evaluations, so that other episodes or another chunk length are scored anew."""
        content = repr((self.mix_index, sorted(self.fingerprints), self.actions_per_chunk)).encode()
        return f"data-{hashlib.blake2b(content, digest_size=4).hexdigest()}"


def select_held_out_sets(variants: Mapping[str, VariantData], baseline: str) -> list[HeldOutSet]:
    """One set for each of the baseline's datasets that can score every variant. Raises if none can."""
    horizon = min(variant.codecs[0].model.action_horizon for variant in variants.values())
    variants = {baseline: variants[baseline], **variants}
    configs = variants[baseline].config.list_dataset_configs()
    held_out_sets, errors = [], []
    for mix_index, config in enumerate(configs):
        assert config.path
        is_repeated = sum(other.path == config.path for other in configs) > 1
        name = format_uri(config.path) + (f" (data.mix[{mix_index}])" if is_repeated else "")
        try:
            episodes = _find_common_held_out(open_dataset(config.path, config), variants)
            data_configs = {
                variant_name: _build_data_config(variant_name, variant, mix_index, config, episodes)
                for variant_name, variant in variants.items()
            }
        except ConfigError as error:
            errors.append(f"{name} cannot score the ablation: {error}")
        else:
            fingerprints = [episode.fingerprint for episode in episodes]
            held_out_sets.append(HeldOutSet(name, mix_index, fingerprints, horizon, data_configs))
    if not held_out_sets:
        raise ConfigError(errors[0])
    for message in errors:
        logger.warning("%s", message)
    return held_out_sets


def _find_common_held_out(dataset: Dataset, variants: Mapping[str, VariantData]) -> list[EpisodeSummary]:
    episodes = list({episode.fingerprint: episode for episode in validate_dataset(dataset).episodes}.values())
    for name, variant in variants.items():
        episodes = find_untrained(dataset, episodes, variant.ancestry)
        if len(episodes) < MIN_EPISODE_COUNT:
            raise ConfigError(
                f"it needs {MIN_EPISODE_COUNT} or more held-out episodes that no variant is trained on, but "
                f"variant '{name}' leaves {len(episodes)}. Set data.validation_episodes for all variants, or "
                "increase data.held_out."
            )
    return episodes


def _build_data_config(
    name: str,
    variant: VariantData,
    mix_index: int,
    baseline_config: DatasetConfig,
    episodes: list[EpisodeSummary],
) -> DatasetConfig:
    """The variant's settings for the baseline's dataset. Raises if they change the states or the actions."""
    assert baseline_config.path
    configs = variant.config.list_dataset_configs()
    # A mix may list one path several times, so the entry with the same index has priority.
    matches = (item for item in configs[mix_index:][:1] + configs if item.path == baseline_config.path)
    config = DatasetConfig(
        **next(matches, baseline_config).model_dump(exclude_unset=True)
        | baseline_config.model_dump(include=BASELINE_KEYS)
        | {"episodes": [episode.name for episode in episodes], "validation_episodes": None}
    )
    dataset = open_dataset(baseline_config.path, config)
    fingerprints = {dataset.read_episode(index).fingerprint for index in range(len(dataset))}
    if fingerprints != {episode.fingerprint for episode in episodes}:
        raise ConfigError(
            f"the [data] settings of variant '{name}' change its frames, states or actions, so the errors "
            "are not comparable. Set them for all variants, or set ablate.suites."
        )
    signature = Signature.from_dataset(dataset)
    mismatches = [find_mismatches(Signature.from_codec(codec), signature) for codec in variant.codecs]
    if all(mismatches):
        raise ConfigError(
            f"variant '{name}' is incompatible with it ({mismatches[0][0]}). Choose another ablate.baseline."
        )
    return config
