"""The data loading benchmark, which builds training batches without running a network."""

import logging
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import simplejpeg
import torch
from PIL import Image

from acot.bench.hardware import get_peak_memory, validate_available_memory
from acot.bench.target import INSTRUCTION, BenchmarkTarget
from acot.bench.training_config import MEASUREMENT_SECONDS, Stopwatch, get_training_config
from acot.checkpoints.tensor_io import build_meta_network
from acot.codec.codec import Codec
from acot.config import Config, DataConfig
from acot.data.episode_file import write_episode
from acot.data.prepare import prepare_training_data
from acot.data.training_data import TrainingData
from acot.model.devices import resolve_device
from acot.model.precision import resolve_precision
from acot.training.batches import get_loader_thread_count, iter_batches, load_batch
from acot.training.cost_model import IMAGE_BYTES
from acot.training.device_throughput import get_synchronized_time
from acot.training.distributed import DistributedContext
from acot.types import Episode, ProgressCallback, ignore_progress
from acot.utils.allocator import reuse_freed_memory
from acot.utils.hub import is_remote

logger = logging.getLogger(__name__)

SYNTHETIC_EPISODE_COUNT = 4
SYNTHETIC_FRAME_COUNT = 32
CPU = torch.device("cpu")


@dataclass(frozen=True)
class DataBenchmarkResult:
    """The fields are the keys of `acot bench data --json`."""

    median_ms: float  # Per batch, without loader threads
    stages_ms: dict[str, float]
    rounds: int
    samples_per_second: float  # With the loader threads that training would use
    peak_memory_bytes: int
    parameters: int
    precision: str
    device: str
    workers: int
    batch_size: int
    made_up: bool  # Whether the episodes are synthetic; the --json key keeps this spelling.
    frames: int
    cameras: int
    image_size: int
    prepare_seconds: float


def benchmark_data_loading(
    target: BenchmarkTarget,
    precision: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DataBenchmarkResult:
    """Time batch loading. A real dataset's cache is kept for training. `precision` is only reported."""
    config, codec = get_training_config(target), target.codec
    train_config, path = config.train, config.data.path
    context = DistributedContext(resolve_device(train_config.device))
    precision = resolve_precision(
        precision or train_config.precision, codec.model, context.device, "training"
    )
    pixel_value_count = train_config.batch_size * codec.camera_slots * 3 * codec.model.image_size**2
    thread_count = get_loader_thread_count(train_config, context)
    validate_available_memory(
        pixel_value_count * (IMAGE_BYTES + 2 * thread_count), CPU, "Lower train.batch_size or train.workers."
    )
    is_synthetic = not (config.data.mix or (path and (is_remote(path) or path.exists())))
    # The word tokenizer avoids downloading a pretrained one.
    prompt_settings = {"backbone": "tiny", "state_in_prompt": False, "vocabulary": None}
    config = config.model_copy(update={"model": codec.model.model_copy(update=prompt_settings)})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory, reuse_freed_memory():
        if is_synthetic:
            logger.info("There is no dataset at data.path, so the episodes are synthetic.")
            config = config.model_copy(
                update={"data": _write_synthetic_dataset(codec, Path(temporary_directory))}
            )
        start = time.perf_counter()
        data = prepare_training_data(config, progress)
        prepare_seconds = time.perf_counter() - start
        stopwatch = Stopwatch(context.device)
        for step in stopwatch.iter_rounds():
            batch = load_batch(data, config, context, step)
            stopwatch.record_lap("load")
            batch.move_to(context.device).apply_augmentation()
            stopwatch.record_lap("augment")
        batch_ms = (
            _time_prefetched_batches(data, config, context, len(stopwatch.laps) + 1)
            if thread_count
            else fmean(stopwatch.compute_round_totals())
        )
    return DataBenchmarkResult(
        median_ms=stopwatch.compute_median_ms(),
        stages_ms=stopwatch.compute_stage_medians(),
        rounds=len(stopwatch.laps),
        samples_per_second=1000 * train_config.batch_size / batch_ms,
        peak_memory_bytes=get_peak_memory(CPU),
        parameters=sum(weight.numel() for weight in build_meta_network(codec).parameters()),
        precision=precision,
        device=str(context.device),
        workers=thread_count,
        batch_size=train_config.batch_size,
        made_up=is_synthetic,
        frames=len(data.instruction_ids),
        cameras=len(data.codec.embodiment.cameras),
        image_size=codec.model.image_size,
        prepare_seconds=prepare_seconds,
    )


def _time_prefetched_batches(
    data: TrainingData, config: Config, context: DistributedContext, first_step: int
) -> float:
    """Return milliseconds per batch. The threads' startup is included, since they prefetch during it."""
    unbounded_config = config.model_copy(update={"train": config.train.model_copy(update={"steps": 2**62})})
    start, batch_count = time.perf_counter(), 0
    with closing(iter_batches(data, unbounded_config, first_step, context)) as batches:
        while (
            elapsed_seconds := get_synchronized_time(context.device) - start
        ) < MEASUREMENT_SECONDS or not batch_count:
            next(batches).move_to(context.device).apply_augmentation()
            batch_count += 1
    return 1000 * elapsed_seconds / batch_count


def _write_synthetic_dataset(codec: Codec, directory: Path) -> DataConfig:
    """The images are smooth with added noise, so that they take as long to decode as camera images."""
    rng, embodiment, image_size = np.random.default_rng(0), codec.embodiment, codec.model.image_size
    shape = (image_size, image_size)
    background = Image.fromarray(rng.integers(240, size=(12, 12, 3), dtype=np.uint8)).resize(shape)
    image = np.asarray(background).clip(0, 239) + rng.integers(16, size=(*shape, 3), dtype=np.uint8)
    jpegs = [
        np.frombuffer(simplejpeg.encode_jpeg(np.roll(image, frame_index, 1)), np.uint8)
        for frame_index in range(SYNTHETIC_FRAME_COUNT)
    ]
    for episode_index in range(SYNTHETIC_EPISODE_COUNT):
        state, action = (
            np.sin(np.arange(SYNTHETIC_FRAME_COUNT)[:, None] / 10 + rng.uniform(0, 6, width))
            for width in (embodiment.state_dim, embodiment.action_dim)
        )
        episode = Episode("", state, action, [INSTRUCTION] * SYNTHETIC_FRAME_COUNT)
        write_episode(
            directory / f"data/{episode_index}.h5",
            embodiment,
            episode,
            dict.fromkeys(embodiment.cameras, jpegs),
        )
    return DataConfig(path=directory / "data", cache=directory / "cache", held_out=0)
