"""`--dry-run`: the plan that a run would use, and its estimated cost."""

from dataclasses import dataclass

import psutil

from acot.config import Config
from acot.training.distributed import init_distributed
from acot.training.memory import get_total_memory
from acot.training.memory_estimate import WeightFootprint
from acot.training.plan import TrainingPlan
from acot.training.planner import plan_training
from acot.training.resume_settings import restore_settings
from acot.training.setup import build_training_setup
from acot.types import ProgressCallback, ignore_progress

CUDA_CONTEXT_BYTES = 600_000_000


@dataclass(frozen=True)
class TrainingEstimate:
    """The fields are the keys of `acot train --dry-run --json`. Memory is per device."""

    parameters: int
    trainable_parameters: int
    steps: int
    batch_size: int
    epochs: float
    device: str
    ranks: int
    precision: str
    plan: TrainingPlan
    memory_bytes: int
    available_memory_bytes: int
    device_memory_bytes: int
    disk_bytes: int
    hours: float  # For the remaining steps


def estimate_training_cost(
    config: Config, resume: bool = False, progress: ProgressCallback = ignore_progress
) -> TrainingEstimate:
    """Run the checks that precede the first training step, without writing to the run directory."""
    config, _ = restore_settings(config, resume)
    with init_distributed(config.train.device) as context:
        with context.synchronize_errors():
            setup = build_training_setup(config, resume, context, progress)
            train_config = setup.config.train
            footprint = WeightFootprint.from_network(setup.network, train_config)
            footprint.validate_disk_space(train_config, setup.first_step)
        is_cuda = context.device.type == "cuda"
        overhead_bytes = CUDA_CONTEXT_BYTES if is_cuda else psutil.Process().memory_info().rss
        planner, plan = plan_training(setup, context)
    return TrainingEstimate(
        parameters=footprint.parameter_count,
        trainable_parameters=footprint.trainable_count,
        steps=train_config.steps,
        batch_size=train_config.batch_size,
        epochs=train_config.steps * train_config.batch_size / len(setup.data.mixture),
        device=str(context.device),
        ranks=context.world_size,
        precision=train_config.precision,
        plan=plan,
        memory_bytes=planner.estimate_memory_bytes(plan) + overhead_bytes,
        available_memory_bytes=planner.available_bytes + overhead_bytes,
        device_memory_bytes=get_total_memory(context.device),
        disk_bytes=footprint.compute_disk_bytes(train_config),
        hours=setup.remaining_step_count * planner.estimate_step_seconds(plan) / 3600,
    )
