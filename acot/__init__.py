"""Train, evaluate and deploy ACoT-VLA robot-arm policies."""

from importlib import import_module
from typing import TYPE_CHECKING

from acot.errors import AcotError, CheckpointError, ConfigError, DatasetError, RobotError
from acot.types import Dimension, Embodiment, Limits, Observation, Plan, Policy, PolicyMetadata, Request
from acot.utils.process_pool import configure_openmp

if TYPE_CHECKING:
    from acot.api.controller import Controller
    from acot.api.evaluation import evaluate
    from acot.api.loading import load
    from acot.api.training import train
    from acot.config import Config, load_config
    from acot.data.dataset import Dataset, open_dataset
    from acot.data.dataset_episode import DatasetEpisode
    from acot.evaluation.report import SuiteResult
    from acot.evaluation.runner import DatasetResult
    from acot.training.result import TrainResult

__all__ = [
    "AcotError",
    "CheckpointError",
    "Config",
    "ConfigError",
    "Controller",
    "Dataset",
    "DatasetEpisode",
    "DatasetError",
    "DatasetResult",
    "Dimension",
    "Embodiment",
    "Limits",
    "Observation",
    "Plan",
    "Policy",
    "PolicyMetadata",
    "Request",
    "RobotError",
    "SuiteResult",
    "TrainResult",
    "evaluate",
    "load",
    "load_config",
    "open_dataset",
    "train",
]
__version__ = "0.3.0"

# These are imported on first use, so that `import acot` is fast and needs only NumPy.
_MODULES_BY_NAME = {
    "Config": "acot.config",
    "Controller": "acot.api.controller",
    "Dataset": "acot.data.dataset",
    "DatasetEpisode": "acot.data.dataset_episode",
    "DatasetResult": "acot.evaluation.runner",
    "SuiteResult": "acot.evaluation.report",
    "TrainResult": "acot.training.result",
    "evaluate": "acot.api.evaluation",
    "load": "acot.api.loading",
    "load_config": "acot.config",
    "open_dataset": "acot.data.dataset",
    "train": "acot.api.training",
}

configure_openmp()

if not TYPE_CHECKING:  # A type checker would accept any attribute of a module that has `__getattr__`.

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'acot' has no attribute {name!r}")
        return getattr(import_module(_MODULES_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
