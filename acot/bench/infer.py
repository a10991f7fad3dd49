"""The inference benchmark: latency by stage, compared with its compute-bound minimum."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from acot.bench.hardware import get_peak_memory, measure_peak_flops, validate_available_memory
from acot.bench.target import BenchmarkTarget, create_random_weights, get_benchmark_instruction
from acot.checkpoints.tensor_io import build_meta_network
from acot.codec.codec import Codec
from acot.inference.sampler import InputArrays
from acot.inference.torch_sampler import TorchSampler
from acot.model.backbone import NetworkInputs
from acot.model.devices import resolve_device
from acot.model.flow import VelocityField, apply_euler_step
from acot.model.network import ActionTensors, Network
from acot.model.precision import resolve_precision
from acot.model.transformer import AdaptiveRmsNorm
from acot.model.weight_dtypes import resolve_weight_dtypes
from acot.policies.network_policy import NetworkPolicy, load_policy, validate_flow_steps
from acot.training.device_throughput import get_synchronized_time
from acot.types import Observation, ProgressCallback, Request, ignore_progress

MIN_PLAN_COUNT, MAX_PLAN_COUNT = 3, 200
MEASUREMENT_SECONDS = 5.0
WORKING_MEMORY_BYTES = 500_000_000  # In addition to the weights
META = torch.device("meta")


@dataclass(frozen=True)
class InferenceBenchmarkResult:
    """The fields are the keys of `acot bench infer --json`."""

    median_ms: float
    fastest_ms: float
    plans: int  # Timed calls of `plan_batch`
    stages_ms: dict[str, float]
    peak_memory_bytes: int
    parameters: int
    precision: str
    device: str
    fused_kernels: bool
    threads: int
    flow_steps: int
    batch: int
    samples: int
    cameras: int
    image_size: int
    prompt_tokens: int
    reference_rows: int  # The reference horizon, or 0 without an EAR
    action_rows: int  # The action horizon
    flops: int  # Per call
    matrix_rate: float  # FLOP/s of the fastest matmul kernel
    floor_ms: float  # Compute-bound minimum latency: `flops` at `matrix_rate`
    rate_share: float  # Fraction of the peak FLOP/s: floor_ms / median_ms


def benchmark_inference(
    target: BenchmarkTarget,
    *,
    device: str = "auto",
    precision: str = "auto",
    flow_steps: int | None = None,
    batch_size: int = 1,
    sample_count: int = 1,
    plan_count: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> InferenceBenchmarkResult:
    """Time `plan_batch` end to end, from images of the network's input size to actions."""
    codec, network = target.codec, build_meta_network(target.codec)
    progress("Loading", 0, 1, "")
    policy = _load_benchmark_policy(target, network, device, precision, flow_steps)
    torch_device, requests = torch.device(policy.device), _build_requests(codec, batch_size, sample_count)
    stage_seconds: dict[str, list[float]] = defaultdict(list)

    def time_plans(label: str, count: int | None, mark_stage: Callable[[str | None], None]) -> list[float]:
        progress(label, 0, count or MIN_PLAN_COUNT, "")
        policy.plan_batch(requests)  # Warm-up: kernel selection and page faults
        seconds: list[float] = []
        while len(seconds) < (
            count or (MIN_PLAN_COUNT if sum(seconds) > MEASUREMENT_SECONDS else MAX_PLAN_COUNT)
        ):
            start = get_synchronized_time(torch_device)
            mark_stage(None)
            policy.plan_batch(requests)
            mark_stage("codec")
            seconds.append(get_synchronized_time(torch_device) - start)
            progress(label, len(seconds), count or max(MIN_PLAN_COUNT, len(seconds)), "")
        return seconds

    seconds, graphs = [], None
    if isinstance(policy.sampler, TorchSampler):
        graphs, policy.sampler.graphs = policy.sampler.graphs, None  # Stage hooks do not run in a graph.
        with _install_stage_timers(policy.sampler.network, torch_device, stage_seconds) as mark_stage:
            seconds = time_plans("Planning", MIN_PLAN_COUNT if graphs else plan_count, mark_stage)
        if graphs:
            policy.sampler.graphs, graphs.is_real_time, graphs.calls_before_compiling = graphs, False, 0
    if not seconds or torch_device.type != "cpu":  # Synchronizing after each stage slows a GPU.
        seconds = time_plans("Planning end to end", plan_count, lambda _: None)

    peak_memory_bytes, median_seconds = get_peak_memory(torch_device), statistics.median(seconds)
    inputs = _encode_requests(codec, requests)
    flops = count_flops(network, inputs, sample_count, policy.flow_steps)
    peak_flops = measure_peak_flops(torch_device, policy.precision)
    return InferenceBenchmarkResult(
        median_ms=1000 * median_seconds,
        fastest_ms=1000 * min(seconds),
        plans=len(seconds),
        stages_ms={name: 1000 * statistics.median(times) for name, times in stage_seconds.items()},
        peak_memory_bytes=peak_memory_bytes,
        parameters=sum(weight.numel() for weight in network.parameters()),
        precision=policy.precision,
        device=policy.device,
        fused_kernels=bool(graphs and graphs.is_fused),
        threads=torch.get_num_threads(),
        flow_steps=policy.flow_steps,
        batch=batch_size,
        samples=sample_count,
        cameras=len(codec.embodiment.cameras),
        image_size=codec.model.image_size,
        prompt_tokens=int(inputs.token_mask[0].sum()),
        reference_rows=codec.model.reference_horizon if codec.model.ear else 0,
        action_rows=codec.model.action_horizon,
        flops=flops,
        matrix_rate=peak_flops,
        floor_ms=1000 * flops / peak_flops,
        rate_share=flops / peak_flops / median_seconds,
    )


def _load_benchmark_policy(
    target: BenchmarkTarget, network: Network, device: str, precision: str, flow_steps: int | None
) -> NetworkPolicy:
    codec, torch_device = target.codec, resolve_device(device)
    validate_flow_steps(flow_steps)
    if precision == "auto" and target.manifest.export:
        precision = target.manifest.export.precision
    resolved_precision = resolve_precision(precision, codec.model, torch_device, "inference")
    dtypes = resolve_weight_dtypes(network, resolved_precision)
    sizes = {name: weight.numel() for name, weight in network.named_parameters()}
    weight_bytes = sum(size * dtypes[name].itemsize for name, size in sizes.items())
    hint = "Choose a lower --precision, or a smaller model."
    validate_available_memory(weight_bytes + min(weight_bytes, WORKING_MEMORY_BYTES), torch_device, hint)
    if target.checkpoint_directory:
        directory, name = str(target.checkpoint_directory), target.manifest.embodiment_name
        return load_policy(directory, device, precision, flow_steps, embodiment=name)
    sampler = TorchSampler(
        codec,
        create_random_weights(codec, torch_device),
        torch_device,
        resolved_precision,
        flow_steps or codec.model.flow_steps,
    )
    return NetworkPolicy(Path(), target.manifest, sampler)


def _build_requests(codec: Codec, batch_size: int, sample_count: int) -> list[Request]:
    rng, image_size = np.random.default_rng(0), codec.model.image_size
    images = {
        name: rng.integers(256, size=(image_size, image_size, 3), dtype=np.uint8)
        for name in codec.embodiment.cameras
    }
    observation = Observation(
        images, np.array(codec.statistics["state"].mean), get_benchmark_instruction(codec)
    )
    return [Request(observation, seed, sample_count) for seed in range(batch_size)]


def _encode_requests(codec: Codec, requests: list[Request]) -> InputArrays:
    observation = requests[0].observation
    arrays = codec.encode_inputs(
        codec.preprocess_images(observation)[None], observation.state[None], [observation.instruction]
    )
    repeated = (np.broadcast_to(array, (len(requests), *array.shape[1:])) for array in arrays)
    return InputArrays(*repeated).trim_padding(codec.model, len(codec.slot_cameras))


@contextmanager
def _install_stage_timers(
    network: Network, device: torch.device, stage_seconds: dict[str, list[float]]
) -> Iterator[Callable[[str | None], None]]:
    """Yield a function that adds the time since its last call to a stage. None starts a plan."""
    last_modules = {
        "vision": network.backbone.vision,
        "language": network.backbone,
        "iar": network.iar,
        "ear": network.ear and network.ear.out,
        "head": network.head.out,
    }
    last_time: float | None = None

    def mark_stage(stage: str | None) -> None:
        nonlocal last_time
        time = get_synchronized_time(device)
        if stage is None:
            for name in ("codec", *(name for name, module in last_modules.items() if module)):
                stage_seconds[name].append(0)
        elif last_time is None:  # During the warm-up call
            return
        else:
            stage_seconds[stage][-1] += time - last_time
        last_time = time

    with ExitStack() as hooks:
        hooks.enter_context(network.backbone.register_forward_pre_hook(lambda *_: mark_stage("codec")))
        for name, module in last_modules.items():
            if module:
                hooks.enter_context(module.register_forward_hook(lambda *_, stage=name: mark_stage(stage)))
        yield mark_stage


def count_flops(network: Network, inputs: InputArrays, sample_count: int, flow_steps: int) -> int:
    """Count the matmul FLOPs of one `plan_batch` call, by tracing a network on the meta device."""
    config, total_sample_count, repeated_flops = network.config, len(inputs.state) * sample_count, 0

    def trace_one_step(
        velocity: VelocityField, noise: Tensor, flow_steps: int, action_prefix_mask: Tensor | None
    ) -> Tensor:
        nonlocal repeated_flops
        previous_flops = counter.get_total_flops()
        actions = apply_euler_step(velocity, noise, 0, flow_steps, action_prefix_mask)
        repeated_flops += (flow_steps - 1) * (counter.get_total_flops() - previous_flops)
        return actions

    meta_inputs = (
        torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device=META) for tensor in inputs
    )
    horizons = config.action_horizon, config.reference_horizon
    noise = ActionTensors(
        *(
            torch.empty(total_sample_count, horizon, network.shape.action_dim, device=META)
            for horizon in horizons
        )
    )
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        context = network.requires_grad_(False).encode(NetworkInputs(*meta_inputs))
        context = context.select_samples(torch.empty(total_sample_count, dtype=torch.int64, device=META))
        network.sample(context, noise, None, None, flow_steps, trace_one_step)
    return counter.get_total_flops() + repeated_flops - flow_steps * _count_precomputed_flops(network)


def _count_precomputed_flops(network: Network) -> int:
    """The FLOPs per flow step that depend only on the flow time, which inference precomputes."""
    modulations = [module.modulation for module in network.modules() if isinstance(module, AdaptiveRmsNorm)]
    time_mlps = [expert.time_mlp for expert in (network.ear, network.head) if expert]
    return sum(
        2 * tensor.numel()
        for module in (*modulations, *time_mlps)
        for tensor in module.parameters()
        if tensor.ndim > 1
    )
