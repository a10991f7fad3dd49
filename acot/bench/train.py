"""The training benchmark: one step with random weights on synthetic samples."""

import logging
import math
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from acot.bench.hardware import (
    get_peak_memory,
    measure_linear_flops,
    measure_peak_flops,
    validate_available_memory,
)
from acot.bench.target import BenchmarkTarget, create_random_weights, get_benchmark_instruction
from acot.bench.training_config import MIN_ROUND_COUNT, Stopwatch, get_training_config
from acot.checkpoints.tensor_io import build_meta_network
from acot.codec.codec import Codec
from acot.config import Config, TrainConfig
from acot.data.training_data import SampleBatch
from acot.errors import AcotError
from acot.kernels import torch_compat
from acot.model.devices import resolve_device, translate_memory_errors
from acot.model.precision import resolve_precision
from acot.training.augment import Augmentation
from acot.training.batches import Batch, RandomDraws, build_batch
from acot.training.device_throughput import get_synchronized_time
from acot.training.distributed import DistributedContext
from acot.training.finetuning import configure_finetuning
from acot.training.initialization import WeightInitializer
from acot.training.memory import release_cached_memory
from acot.training.memory_estimate import WeightFootprint, format_memory_hint
from acot.training.plan import TrainingPlan
from acot.training.planner import TrainingPlanner
from acot.training.soap import BASIS_UPDATE_INTERVAL
from acot.training.train_state import TrainState
from acot.utils.allocator import reuse_freed_memory

logger = logging.getLogger(__name__)

# Forward-backward passes (micro-batches) timed per step, except on CUDA. All passes take the same time.
TIMED_PASS_COUNT = 2
MATMUL_MEASUREMENT_INTERVAL_SECONDS = 1
PASS_STAGES = ("augment", "forward", "backward")


@dataclass(frozen=True)
class TrainingBenchmarkResult:
    """The fields are the keys of `acot bench train --json`."""

    median_ms: float  # Per step
    stages_ms: dict[str, float]
    rounds: int
    samples_per_second: float
    peak_memory_bytes: int
    parameters: int
    trainable_parameters: int
    precision: str
    device: str
    threads: int
    batch_size: int
    plan: TrainingPlan
    estimated_memory_bytes: int
    first_step_seconds: float
    passes: int  # Micro-batches per step
    timed_passes: int
    operations: int  # FLOPs per step
    linear_rate: float  # FLOP/s of `functional.linear`
    best_rate: float  # FLOP/s of the fastest matmul kernel
    share_of_linear_rate: float  # The step's FLOP/s divided by `linear_rate`
    share_of_best_rate: float


def benchmark_training(target: BenchmarkTarget, precision: str | None = None) -> TrainingBenchmarkResult:
    """`precision` overrides train.precision."""
    config, codec = get_training_config(target), target.codec
    train_config = config.train
    device = resolve_device(train_config.device)
    context = DistributedContext(device)
    precision = resolve_precision(precision or train_config.precision, codec.model, device, "training")
    dtype = getattr(torch, precision)
    hint = format_memory_hint(train_config, context, dtype)
    hint += "\nOr measure fewer layers, as with --set model.depth=2 --set model.vision_depth=3."
    network = configure_finetuning(build_meta_network(codec), train_config, dtype)
    footprint = WeightFootprint.from_network(network, train_config)
    sample_batch = make_synthetic_batch(codec, config, 1)
    planner = TrainingPlanner(network, train_config, context, dtype, sample_batch)
    plan = planner.select_plan(train_config.steps)
    validate_available_memory(planner.estimate_memory_bytes(plan), device, hint)
    step_flops = train_config.batch_size * count_flops(codec, train_config, sample_batch)
    is_cuda, sample_count = device.type == "cuda", train_config.batch_size
    if not is_cuda:
        sample_count = min(sample_count, TIMED_PASS_COUNT * plan.micro_batch_size)
    batch = make_synthetic_batch(codec, config, sample_count).pin_memory(device)

    logger.info(
        "Timing steps of %s parameters on %s in %s.", f"{footprint.parameter_count:,}", device, precision
    )
    with translate_memory_errors(hint):
        matmul_flops = [_measure_matmul_flops(device, precision)] if is_cuda else []
        release_cached_memory(device)
        state = TrainState(network, train_config, context, dtype, plan)
        state.load_weights(
            WeightInitializer(network, create_random_weights(codec, device), train_config).build_weights()
        )
        state.step = BASIS_UPDATE_INTERVAL - 1  # Skip SOAP's slower warm-up steps.
        stopwatch, next_measurement_time = Stopwatch(device), 0.0
        timer = (_EventTimer if is_cuda else _HostTimer)(
            state, stopwatch, train_config.batch_size / sample_count
        )
        min_round_count = BASIS_UPDATE_INTERVAL if train_config.optimizer == "soap" else MIN_ROUND_COUNT
        with reuse_freed_memory():
            start = time.perf_counter()
            for round_index in stopwatch.iter_rounds(min_round_count):
                try:
                    state.train_step(batch)
                except FloatingPointError as error:
                    raise AcotError(f"On synthetic samples {error}. Lower train.learning_rate.") from None
                timer.end_step()
                if not round_index:
                    first_step_seconds = time.perf_counter() - start
                # Remeasure the matmul, since a shared machine's speed drifts. A GPU may lack the memory.
                if not is_cuda and get_synchronized_time(device) > next_measurement_time:
                    matmul_flops.append(_measure_matmul_flops(device, precision))
                    next_measurement_time = (
                        get_synchronized_time(device) + MATMUL_MEASUREMENT_INTERVAL_SECONDS
                    )

    plan = state.accumulator.plan
    linear_flops, peak_flops = np.median(matmul_flops, 0).tolist()
    median_ms, stages_ms = stopwatch.compute_median_ms(), stopwatch.compute_stage_medians()
    achieved_flops = 1000 * step_flops / median_ms
    return TrainingBenchmarkResult(
        median_ms=median_ms,
        stages_ms={stage: stages_ms[stage] for stage in (*PASS_STAGES, "update")},
        rounds=len(stopwatch.laps),
        samples_per_second=1000 * train_config.batch_size / fmean(stopwatch.compute_round_totals()),
        peak_memory_bytes=get_peak_memory(device),
        parameters=footprint.parameter_count,
        trainable_parameters=footprint.trainable_count,
        precision=precision,
        device=str(device),
        threads=torch.get_num_threads(),
        batch_size=train_config.batch_size,
        plan=plan,
        estimated_memory_bytes=planner.estimate_memory_bytes(plan),
        first_step_seconds=first_step_seconds,
        passes=math.ceil(train_config.batch_size / plan.micro_batch_size),
        timed_passes=math.ceil(sample_count / plan.micro_batch_size),
        operations=step_flops,
        linear_rate=linear_flops,
        best_rate=peak_flops,
        share_of_linear_rate=achieved_flops / linear_flops,
        share_of_best_rate=achieved_flops / peak_flops,
    )


def _measure_matmul_flops(device: torch.device, precision: str) -> tuple[float, float]:
    return measure_linear_flops(device, precision), measure_peak_flops(device, precision)


class _HostTimer:
    """Times each stage as it ends. The passes' times are multiplied by `scale`."""

    def __init__(self, state: TrainState, stopwatch: Stopwatch, scale: float) -> None:
        self._stopwatch = stopwatch
        state.accumulator.on_stage_end = lambda stage: stopwatch.record_lap(
            stage if stage in PASS_STAGES else "augment", scale
        )

    def end_step(self) -> None:
        self._stopwatch.record_lap("update")


class _EventTimer:
    """Times the step, and divides it among the stages with CUDA events, which a graph also replays."""

    def __init__(self, state: TrainState, stopwatch: Stopwatch, scale: float) -> None:
        self._state, self._stopwatch = state, stopwatch
        self._events: dict[str, Any] = defaultdict(
            lambda: torch.cuda.Event(enable_timing=True, external=True)
        )
        state.accumulator.on_stage_end = self._record_event

    def _record_event(self, stage: str) -> None:
        self._events[stage].record(torch.cuda.current_stream(self._state.context.device))

    def end_step(self) -> None:
        self._stopwatch.record_lap("update")
        state, stages_ms = self._state, self._stopwatch.laps[-1]
        pass_count = state.config.batch_size / state.accumulator.plan.micro_batch_size
        # The events hold the last pass's times. Time outside the passes counts as the update.
        for previous_stage, stage in zip(("transfer", *PASS_STAGES), PASS_STAGES, strict=False):
            stages_ms[stage] = pass_count * self._events[previous_stage].elapsed_time(self._events[stage])
            stages_ms["update"] -= stages_ms[stage]


def make_synthetic_batch(codec: Codec, config: Config, batch_size: int) -> Batch:
    rng, model_config, embodiment = np.random.default_rng(0), codec.model, codec.embodiment
    images = rng.integers(
        256, size=(batch_size, len(embodiment.cameras), *[model_config.image_size] * 2, 3), dtype=np.uint8
    )
    robot_state = np.tile(codec.statistics["state"].mean, (batch_size, 1))
    actions, reference = (
        rng.standard_normal((batch_size, horizon, codec.action_width), np.float32)
        for horizon in (model_config.action_horizon, model_config.reference_horizon)
    )
    samples = SampleBatch(
        codec.encode_inputs(images, robot_state, [get_benchmark_instruction(codec)] * batch_size),
        actions,
        reference,
    )
    draws = RandomDraws.sample(codec, batch_size, rng, config.train.noise_draws)
    augmentation = Augmentation.from_draws(codec.slot_cameras, config.augment, draws.augmentation)
    return build_batch(samples, draws, range(batch_size), model_config)._replace(augmentation=augmentation)


def count_flops(codec: Codec, train_config: TrainConfig, batch: Batch) -> int:
    """Count the matmul FLOPs of one pass, excluding recomputation by checkpointing or fused attention."""
    network = configure_finetuning(build_meta_network(codec), train_config, torch.float32)
    with torch_compat.create_fake_tensor_mode() as mode, ExitStack() as stack:
        batch = batch.map_tensors(mode.from_tensor)
        for module in network.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        counter = stack.enter_context(FlopCounterMode(display=False))
        network(
            batch.inputs, batch.targets, batch.noise, batch.time, batch.action_prefix_mask, trim=False
        ).total.backward()
    return counter.get_total_flops()
