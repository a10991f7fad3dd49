"""`acot.train`."""

from collections.abc import Callable

from acot.config.loading import ConfigSource, Overrides
from acot.training.result import TrainResult
from acot.training.run_config import load_training_config
from acot.types import ProgressCallback, ignore_progress
from acot.utils.arguments import translate_os_errors, validate_type
from acot.utils.signals import catch_preemption


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> TrainResult:
    """Train a policy, and write its checkpoints and metrics to train.out.

    Under torchrun, call it on every rank. Ctrl-C, SIGTERM or SIGUSR1 saves a checkpoint and returns, if it
    runs in the main thread.

    Args:
        config: A TOML file, a template's name such as "tiny", a mapping of settings or a `Config`. With
            `resume`, also a run directory, whose stored settings apply.
        overrides: Settings to replace, such as `{"train.steps": 1000}`, or `KEY=VALUE` strings.
        resume: Continue from the newest checkpoint in train.out, if there is one.
        progress: Called with (stage, completed, total, status) while preparing data and after each step.

    Returns:
        The last checkpoint and its validation metrics.

    Raises:
        ConfigError: The config is invalid, or conflicts with train.start or with the resumed run.
        DatasetError: The data is missing, corrupt or unusable.
        CheckpointError: train.out contains a run and `resume` is false, or a checkpoint is unusable.
        AcotError: The loss became non-finite, memory or disk space ran out, or SIGUSR1 arrived during setup.
    """
    validate_type("resume", resume, bool, "True or False")
    validate_type("progress", progress, Callable, "a function of (stage, completed, total, status)")
    with translate_os_errors(), catch_preemption():
        config = load_training_config(config, overrides, resume)
        from acot.training import trainer  # It imports torch, so a typo in the config fails first.

        return trainer.train(config, resume=resume, progress=progress)
