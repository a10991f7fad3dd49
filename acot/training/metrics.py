"""Metrics logging to metrics.jsonl and its plot, and optionally to TensorBoard or Weights & Biases."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from acot.config import Config, TrainConfig
from acot.errors import AcotError, import_extra
from acot.training import run_directory
from acot.utils.filesystem import write_text

MetricsWriter = Callable[[Mapping[str, float]], None]


@contextmanager
def _open_tensorboard_writer(config: Config, step: int) -> Iterator[MetricsWriter]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(config.train.out / "tensorboard", purge_step=step + 1, flush_secs=10) as writer:

        def write_metrics(metrics: Mapping[str, float]) -> None:
            for name in metrics.keys() - {"step"}:
                writer.add_scalar(name, metrics[name], metrics["step"])

        yield write_metrics


@contextmanager
def _open_wandb_writer(config: Config, step: int) -> Iterator[MetricsWriter]:
    import wandb

    output_directory = config.train.out
    if not (id_path := output_directory / "wandb-id").exists():  # A resumed run continues its W&B run.
        write_text(id_path, uuid.uuid4().hex)
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "acot"),
            name=os.environ.get("WANDB_NAME", output_directory.name),
            id=id_path.read_text(encoding="utf-8"),
            resume="allow",
            dir=str(output_directory),
            config=config.model_dump(mode="json"),
        )
    except wandb.Error as error:
        raise AcotError(f"Weights & Biases: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    with run:
        # W&B's built-in step cannot decrease, but the training step does when resuming after a crash.
        run.define_metric("*", step_metric="step")
        yield lambda metrics: run.log(dict(metrics))


WRITER_FACTORIES = {"tensorboard": _open_tensorboard_writer, "wandb": _open_wandb_writer}


def validate_logger_dependencies(config: TrainConfig) -> None:
    for name in config.log_to:
        import_extra(name, name, f"train.log_to: {name}")


class MetricsLogger:
    """Writes nothing unless `is_enabled`, which holds on the main process only."""

    def __init__(self, config: Config, is_enabled: bool) -> None:
        self.config, self.run_directory, self.is_enabled = config, config.train.out, is_enabled
        self._writers: list[MetricsWriter] = []
        self._stack = ExitStack()

    def start(self, step: int) -> None:
        if self.is_enabled:
            for name in dict.fromkeys(self.config.train.log_to):
                self._writers.append(self._stack.enter_context(WRITER_FACTORIES[name](self.config, step)))
            run_directory.initialize_run(self.config, step)
            self._writers.insert(0, lambda metrics: run_directory.append_metrics(self.run_directory, metrics))

    def write(self, metrics: Mapping[str, float]) -> None:
        for write_metrics in self._writers:
            write_metrics(metrics)

    def plot_losses(self) -> None:
        from acot.viz.losses import plot_losses  # Other ranks and dry runs skip the matplotlib import.

        plot_losses(
            run_directory.read_metrics(self.run_directory), self.run_directory / run_directory.LOSS_PLOT_FILE
        )

    def close(self) -> None:
        self._stack.close()
