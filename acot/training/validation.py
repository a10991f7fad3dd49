"""Validation during training."""

import math

import numpy as np

from acot.codec.codec import Target, compute_target_offsets
from acot.compatibility.check import is_same_robot
from acot.data.training_data import TrainingData
from acot.model.devices import is_out_of_memory
from acot.model.network import Network
from acot.training.batches import RandomDraws, build_batch, get_sample_indices
from acot.training.distributed import DistributedContext
from acot.training.memory import release_cached_memory
from acot.training.train_state import TrainState


def compute_validation_metrics(state: TrainState, data: TrainingData, frames: np.ndarray) -> dict[str, float]:
    """Return the EMA weights' loss, and their RMSE in the robot's units with references sampled by the EAR.

    The frames and the noise are fixed, so the metrics of two checkpoints are comparable. With several
    robots, whose units differ, the RMSE is in normalized units.
    """
    context, batch_size = state.context, state.accumulator.plan.micro_batch_size
    with state.use_ema_weights() as network:
        while True:
            try:
                loss, error_sums = _evaluate_frames(network, context, data, frames, batch_size)
                break
            except (MemoryError, RuntimeError) as error:
                # Under FSDP the other ranks are blocked inside the pass that failed.
                if not is_out_of_memory(error) or state.parallel_network.is_sharded:
                    raise
                if not state.accumulator.release_graphs():
                    if batch_size == 1:
                        raise
                    batch_size = math.ceil(batch_size / 2)
            release_cached_memory(context.device)
    totals, counts = np.sum(context.gather_objects(error_sums), 0).T
    errors = zip(("action_rmse", "reference_rmse"), np.sqrt(totals / counts).tolist(), strict=False)
    return {"loss": sum(context.gather_objects(loss))} | dict(errors)


def _evaluate_frames(
    network: Network, context: DistributedContext, data: TrainingData, frames: np.ndarray, batch_size: int
) -> tuple[float, np.ndarray]:
    """This rank's part of the loss, and the sum and count of each target's squared errors, [targets, 2]."""
    model_config = data.codec.model
    draws = RandomDraws.sample(data.codec, len(frames), np.random.default_rng(0))
    targets: list[Target] = ["actions", "reference"] if model_config.ear else ["actions"]
    is_normalized = not all(
        is_same_robot(data.codec.embodiment.robot, entry.codec.embodiment.robot) for entry in data.embodiments
    )
    loss, error_sums = 0.0, np.zeros((len(targets), 2))
    for indices in context.partition_indices(len(frames), batch_size):
        batch_frames = frames[get_sample_indices(indices)]
        batch = build_batch(data.load_batch(batch_frames), draws, indices, model_config).move_to(
            context.device
        )
        losses, sampled = network.compute_losses_and_samples(
            batch.inputs, batch.targets, batch.noise, batch.time, batch.action_mask
        )
        loss += losses.total.item() * batch.global_fraction
        for error_sum, target in zip(error_sums, targets if indices else (), strict=False):
            encoded = getattr(sampled, target).cpu().numpy()
            for entry, sample_indices, local_frames in data.partition_frames(batch_frames):
                codec, offsets = entry.codec, compute_target_offsets(model_config, target)
                actions = codec.decode_actions(
                    target, encoded[sample_indices], entry.frames.state[local_frames]
                )
                errors = entry.frames.compute_squared_errors(
                    actions, local_frames, offsets, entry.evaluation_rotations
                )
                if is_normalized:
                    errors /= codec.statistics[target].compute_scaling("mean_std")[1] ** 2
                error_sum += errors.sum(), errors.size
    return loss, error_sums
