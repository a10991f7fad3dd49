"""The training loop."""

import logging
import threading
from contextlib import ExitStack, closing
from statistics import fmean

import torch

from acot.checkpoints.manifest import get_checkpoint_directory, list_saved_steps, read_manifest
from acot.config import Config
from acot.data.training_data import TrainingData
from acot.errors import AcotError, CheckpointError
from acot.model.devices import translate_memory_errors
from acot.training import run_directory
from acot.training.batches import iter_batches
from acot.training.checkpointing import ResumeCheckpoint, build_manifest, save_checkpoint
from acot.training.closed_loop import evaluate_checkpoint, is_evaluation_pending
from acot.training.distributed import DistributedContext, init_distributed
from acot.training.memory_estimate import WeightFootprint, format_memory_hint
from acot.training.metrics import MetricsLogger
from acot.training.plan import write_plan
from acot.training.planner import plan_training
from acot.training.result import TrainResult
from acot.training.resume_settings import SettingsHistory, restore_settings, write_history
from acot.training.run_log import RunLog, capture_run_log
from acot.training.setup import TrainingSetup, build_training_setup
from acot.training.throughput import ThroughputMeter, format_throughput
from acot.training.train_state import TrainState, validate_finite
from acot.training.validation import compute_validation_metrics
from acot.types import ProgressCallback, ignore_progress
from acot.utils.allocator import reuse_freed_memory
from acot.utils.filesystem import lock_directory
from acot.utils.signals import (
    PREEMPTION_SIGNALS,
    PreemptedError,
    abort_on_signals,
    catch_preemption,
    catch_stop_signals,
)

logger = logging.getLogger(__name__)

LOSS_LABELS = (("head", "action_loss"), ("EAR", "reference_loss"))


def train(
    config: Config, *, resume: bool = False, progress: ProgressCallback = ignore_progress
) -> TrainResult:
    """Train with a validated config. `acot.train` documents the arguments and the errors."""
    with (
        catch_preemption() as preemption,
        capture_run_log() as run_log,
        torch.inference_mode(False),  # Enables gradients, which the caller may have disabled.
        ExitStack() as stack,
    ):
        config, history = restore_settings(config, resume)
        output_directory = config.train.out
        context = stack.enter_context(init_distributed(config.train.device))
        with context.synchronize_errors(), abort_on_signals(*PREEMPTION_SIGNALS):
            if not preemption.is_requested:
                setup = build_training_setup(config, resume, context, progress)
        _raise_if_preempted(context)
        _validate_rank_consistency(setup, context)
        step, train_config = setup.first_step, setup.config.train
        with context.synchronize_errors():
            if context.is_main_process:
                stack.enter_context(lock_directory(output_directory, "training"))
                if max(list_saved_steps(output_directory), default=0) != step:
                    raise CheckpointError(
                        f"{output_directory}: another process saved a checkpoint here during setup."
                    )
        is_finished = True
        if step < train_config.steps or (
            step == train_config.steps and is_evaluation_pending(train_config, step)
        ):
            with translate_memory_errors(format_memory_hint(train_config, context, setup.dtype)):
                step, is_finished = _run_training(setup, history, context, run_log, progress)
        checkpoint = get_checkpoint_directory(output_directory, step)
        result = TrainResult(checkpoint, step, is_finished, read_manifest(checkpoint).validation)
        run_log.write(f"{'Finished' if is_finished else 'Stopped by a signal'} at step {step}.")
        # A barrier, because torchrun terminates all ranks once one exits with a non-zero status.
        context.gather_objects(None)
    return result


def _synchronize_stop(context: DistributedContext, is_stop_requested: bool = False) -> bool:
    """Whether any rank must stop. SIGUSR1 on one rank counts for all, so they exit with one status."""
    with catch_preemption() as preemption:
        requests = context.gather_objects((is_stop_requested, preemption.is_requested))
        if any(is_preempted for _, is_preempted in requests):
            preemption.is_requested = True
    return any(map(any, requests))


def _raise_if_preempted(context: DistributedContext) -> None:
    if _synchronize_stop(context):
        raise PreemptedError("SIGUSR1 stopped the run during setup. Repeat the command with --resume.")


def _validate_rank_consistency(setup: TrainingSetup, context: DistributedContext) -> None:
    output_directory, data = setup.config.train.out, setup.data
    for description, value, hint in (
        ("episodes", (data.trained_on, data.instructions), "Provide the same data on every node."),
        ("checkpoints", setup.first_step, f"{output_directory} must be on a shared file system."),
    ):
        if any(rank_value != value for rank_value in context.gather_objects(value)):
            raise AcotError(f"The ranks have different {description}. {hint}")


def _run_training(
    setup: TrainingSetup,
    history: SettingsHistory,
    context: DistributedContext,
    run_log: RunLog,
    progress: ProgressCallback,
) -> tuple[int, bool]:
    """Return the last step, and whether the run finished."""
    train_config = setup.config.train
    footprint = WeightFootprint.from_network(setup.network, train_config)
    with context.synchronize_errors():
        footprint.validate_memory(train_config, context, setup.dtype)
        if context.is_main_process:
            run_directory.remove_temporary_files(train_config.out)
            footprint.validate_disk_space(train_config, setup.first_step)
            run_log.start(train_config.out, setup.first_step)
    planner, plan = plan_training(setup, context)
    if not planner.has_enough_memory(plan):
        logger.warning(
            "Training needs about %.1f GB, but %.1f GB are available on %s.",
            planner.estimate_memory_bytes(plan) / 1e9,
            planner.available_bytes / 1e9,
            context.device,
        )
    logger.info("Each step: %s.", plan.format_summary())
    state = TrainState(setup.network, train_config, context, setup.dtype, plan)
    meter = ThroughputMeter(
        train_config.batch_size, planner.flops_per_sample, planner.device_throughput, context
    )
    with context.synchronize_errors():
        if isinstance(setup.weight_source, ResumeCheckpoint):
            state.restore_checkpoint(setup.first_step, setup.weight_source.tensors)
        else:
            state.load_weights(setup.weight_source.build_weights())
    _log_training_start(state, footprint)
    with (
        closing(MetricsLogger(setup.config, context.is_main_process)) as metrics_logger,
        reuse_freed_memory(),
    ):
        with context.synchronize_errors():
            metrics_logger.start(state.step)
            if context.is_main_process:
                history.changes += setup.changes
                write_history(train_config.out, history)
        _raise_if_preempted(context)  # The first step may compile for minutes.
        try:
            is_finished = _run_steps(state, setup, metrics_logger, meter, run_log, progress)
        except FloatingPointError as error:
            raise _build_abort_error(state, str(error), "Lower train.learning_rate") from None
        except OSError as error:
            raise _build_abort_error(
                state, f"{error.strerror or error}", f"Free disk space in {train_config.out}"
            ) from None
    return state.step, is_finished


def _log_training_start(state: TrainState, footprint: WeightFootprint) -> None:
    config, context = state.config, state.context
    parameters = f"{footprint.trainable_count:,}"
    if footprint.trainable_count < footprint.parameter_count:
        parameters += f" of {footprint.parameter_count:,}"
    devices = str(context.device)
    if context.world_size > 1:
        devices = f"{context.world_size} ranks ({config.parallel}, {context.device.type})"
    logger.info(
        "Training %s parameters on %s in %s, from step %d.", parameters, devices, config.precision, state.step
    )


def _build_abort_error(state: TrainState, cause: str, hint: str) -> AcotError:
    output_directory = state.config.out
    saved_steps = list_saved_steps(output_directory)
    checkpoint_status = (
        f"The last good checkpoint is {get_checkpoint_directory(output_directory, saved_steps[-1])}"
        if saved_steps
        else "Nothing was saved"
    )
    return AcotError(
        f"Training stopped after step {state.step}: {cause}. {checkpoint_status}. {hint}, and add --resume."
    )


def _run_steps(
    state: TrainState,
    setup: TrainingSetup,
    metrics_logger: MetricsLogger,
    meter: ThroughputMeter,
    run_log: RunLog,
    progress: ProgressCallback,
) -> bool:
    """Return whether the run finished."""
    data, config = setup.data, setup.config
    train_config, context = config.train, state.context
    loss_status = held_out_status = speed_status = ""
    step_metrics: list[dict[str, float]] = []
    with (
        catch_stop_signals() as stop_event,
        closing(iter_batches(data, config, state.step, context)) as batches,
    ):
        should_stop = is_evaluation_pending(train_config, state.step) and _process_checkpoint(
            state, metrics_logger, stop_event, progress
        )
        meter.reset()
        for batch in () if should_stop else meter.time_batches(batches):
            step_metrics.append(state.train_step(batch))
            step, should_stop = state.step, _synchronize_stop(context, stop_event.is_set())
            is_save_step = train_config.is_save_step(step)
            if is_save_step or should_stop or step == 1 or step % train_config.log_every == 0:
                record = {"step": step} | {
                    name: fmean(metrics[name] for metrics in step_metrics) for name in step_metrics[0]
                }
                record |= meter.compute_metrics(len(step_metrics))
                validation = (
                    _run_validation(state, data, is_full=is_save_step) if is_save_step or should_stop else {}
                )
                record |= {f"validation_{name}": value for name, value in validation.items()}
                with context.synchronize_errors():
                    # Log before saving, so that a crash cannot leave a checkpoint without its metrics.
                    metrics_logger.write(record)
                    if context.is_main_process and (is_save_step or should_stop or step == 1):
                        write_plan(train_config, state.accumulator.plan)
                loss_status = "loss: " + " ".join(
                    f"{name} {record[key]:.3f}" for name, key in LOSS_LABELS if key in record
                )
                held_out_status = (
                    f"  held-out {validation['action_rmse']:.3g}" if validation else held_out_status
                )
                step_metrics, speed_status = [], format_throughput(record)
                run_log.write(
                    f"Step {step}/{train_config.steps}  {loss_status}{held_out_status}{speed_status}"
                )
                if is_save_step or should_stop:
                    save_checkpoint(state, build_manifest(step, data, setup.inputs, validation))
                    run_log.write(f"Saved {get_checkpoint_directory(train_config.out, step)}.")
                    should_stop = _process_checkpoint(state, metrics_logger, stop_event, progress)
                meter.reset()
            progress("Training", step, train_config.steps, loss_status + held_out_status + speed_status)
            if should_stop:
                break
    return state.step >= train_config.steps and not (
        should_stop and is_evaluation_pending(train_config, state.step)
    )


def _process_checkpoint(
    state: TrainState, metrics_logger: MetricsLogger, stop_event: threading.Event, progress: ProgressCallback
) -> bool:
    """Evaluate the newest checkpoint if that is due, prune the others, and return whether to stop."""
    context = state.context
    should_stop = _synchronize_stop(context, stop_event.is_set())
    with context.synchronize_errors():
        if context.is_main_process:
            if state.config.is_evaluation_step(state.step) and not should_stop:
                evaluate_checkpoint(state, metrics_logger, progress)
            run_directory.prune_checkpoints(state.config)
            metrics_logger.plot_losses()
    return _synchronize_stop(context, stop_event.is_set())


def _run_validation(state: TrainState, data: TrainingData, is_full: bool) -> dict[str, float]:
    """Raise if the EMA weights give non-finite outputs. Unless `is_full`, check one frame and return {}."""
    uses_held_out = is_full and len(data.held_out) > 0
    frames = (
        data.held_out.sample_evenly(state.config.validation_frames)
        if uses_held_out
        else data.training.sample_evenly(1)
    )
    validate_finite(validation := compute_validation_metrics(state, data, frames))
    return validation if uses_held_out else {}
