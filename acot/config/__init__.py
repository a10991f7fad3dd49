"""The training config: its schema, and loading it from TOML."""

from acot.config.data import DataConfig, DatasetConfig, find_dimensions
from acot.config.loading import CONFIG_KEYS, Config, load_config, load_dataset_config
from acot.config.model import PAPER_SETTINGS, ModelConfig
from acot.config.train import AugmentConfig, TrainConfig

__all__ = [
    "CONFIG_KEYS",
    "PAPER_SETTINGS",
    "AugmentConfig",
    "Config",
    "DataConfig",
    "DatasetConfig",
    "ModelConfig",
    "TrainConfig",
    "find_dimensions",
    "load_config",
    "load_dataset_config",
]
