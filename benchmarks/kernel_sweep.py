"""Time one tower's layers with alternatives to the launch configurations of `acot.kernels.triton.tuning`.

Usage: python benchmarks/kernel_sweep.py TEMPLATE TOWER [--tokens N] [--batch N] [--samples N]

The search is coordinate descent: each kernel tries every candidate while the others use their best so far.
All layers run in one CUDA graph, so weights are read from memory and not from L2. Worker processes fill
Triton's cache first.
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
import triton

from acot.bench.target import create_random_weights, open_benchmark_target
from acot.checkpoints.tensor_io import build_meta_network
from acot.inference.capture import GraphCapturer
from acot.inference.fused import copy_with_triton_kernels
from acot.inference.optimization import optimize_for_inference
from acot.kernels.triton import tuning
from acot.kernels.triton.attention import AttentionConfig
from acot.kernels.triton.launch import GpuTarget
from acot.kernels.triton.linear import LinearConfig
from acot.model.backbone import PrefixCache
from acot.utils.process_pool import count_available_cpus

DEVICE = torch.device("cuda")
SELECT_LINEAR, SELECT_ATTENTION = tuning.select_linear_config, tuning.select_attention_config
# Each is (block_inputs, splits, warps, stages).
REDUCTIONS = [(256, 4, 4, 1), (128, 8, 8, 1), (256, 8, 8, 1), (128, 4, 4, 4), (64, 4, 4, 4), (256, 1, 4, 4)]
NARROW_TILES = [
    LinearConfig(16, columns, *reduction) for columns, reduction in product((8, 16, 32, 64), REDUCTIONS)
]
WIDE_TILES = [
    LinearConfig(rows, columns, 64 if columns > 32 else 128, 1, 8 if rows * columns > 8192 else 4, 4)
    for rows, columns in product((64, 128), (16, 32, 64, 128, 256))
]
ATTENTION_TILES = [
    AttentionConfig(rows, keys, splits, 4, stages)
    for rows, keys, (splits, stages) in product((16, 32, 64), (32, 64, 128), ((1, 3), (4, 2), (16, 1)))
]


@cache
def build_tower(
    template: str, tower: str, token_count: int, batch_size: int, sample_count: int, depth: int
) -> Callable:
    """Return a function that runs the tower once. A `depth` of 0 selects the template's depth."""
    overrides = ["model.vocabulary=64", "model.reasoners=false"]
    overrides += [f"model.depth={depth}", f"model.vision_depth={depth}"] if depth else []
    file = Path(__file__).parents[1] / "templates" / f"{template}.toml"
    codec = open_benchmark_target(file, overrides, is_template=True).codec
    baseline = optimize_for_inference(
        build_meta_network(codec), create_random_weights(codec, DEVICE), DEVICE, "bfloat16", 10
    )
    network = copy_with_triton_kernels(baseline, torch.bfloat16, GpuTarget.from_device(DEVICE))
    config = codec.model
    draw_tensor = partial(torch.randn, device=DEVICE)
    token_mask = torch.ones(batch_size, token_count, dtype=torch.bool, device=DEVICE)
    if tower == "vision":
        vision = network.backbone.vision
        return partial(
            vision.layers, draw_tensor(2 * batch_size, vision.patches_per_side**2, config.vision_width)
        )
    if tower == "language":
        return partial(
            network.backbone.compute_prefix_cache,
            draw_tensor(batch_size, token_count, config.language_width),
            token_mask,
        )
    cache_shape = (batch_size, token_count, config.kv_heads, config.head_dim)
    horizon = config.reference_horizon
    keys, values = draw_tensor(2, config.depth, *cache_shape).bfloat16()
    run_expert = network.head.bind_prefix(
        PrefixCache(tuple(keys), tuple(values), token_mask.repeat(sample_count, 1)), horizon
    )
    return partial(
        run_expert,
        draw_tensor(batch_size * sample_count, horizon, config.head_width),
        token_mask.new_ones(1, 1) / 2,
    )


@torch.inference_mode()
def run_tower(case: tuple, depth: int, config_overrides: dict) -> dict | None:
    """Run with `config_overrides`. Return each kernel's candidates, or None if Triton is out of resources."""
    candidates: dict = {"attention": ATTENTION_TILES} if case[1] != "vision" else {}

    def select_linear_config(epilogue, row_count, column_count, input_count, target):
        key = epilogue, column_count, input_count
        candidates[key] = [None, *NARROW_TILES * (row_count <= 128), *WIDE_TILES * (row_count > 16)]
        return config_overrides.get(
            key, SELECT_LINEAR(epilogue, row_count, column_count, input_count, target)
        )

    tuning.select_linear_config = select_linear_config
    tuning.select_attention_config = lambda *shapes: (
        config_overrides.get("attention") or SELECT_ATTENTION(*shapes)
    )
    try:
        build_tower(*case, depth)()
    except triton.OutOfResources:
        return None
    return candidates


@torch.inference_mode()
def measure_tower_ms(case: tuple, config_overrides: dict) -> float:
    if run_tower(case, 0, config_overrides) is None:
        return float("inf")
    replay = GraphCapturer(DEVICE).capture_graph(build_tower(*case, 0), 1)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("template")
    parser.add_argument("tower", choices=["expert", "language", "vision"])
    parser.add_argument("--tokens", type=int, default=544, help="Prefix length")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--samples", type=int, default=1)
    case = tuple(vars(parser.parse_args()).values())
    candidates, best_configs = run_tower(case, 0, {}), {}
    trials = [{key: config} for key, configs in candidates.items() for config in configs]
    with multiprocessing.get_context("spawn").Pool(min(count_available_cpus(), 12)) as pool:
        pool.map(partial(run_tower, case, 2), trials)
    print(f"{torch.cuda.get_device_name()}. Heuristic: {measure_tower_ms(case, {}):.3f} ms")
    for key, configs in candidates.items():
        times = {config: measure_tower_ms(case, best_configs | {key: config}) for config in configs}
        ranking = sorted(times, key=times.get)
        best_configs[key] = ranking[0]
        print(key, *(f"  {times[config]:.3f} ms: {config or 'cuBLAS'}" for config in ranking[:5]), sep="\n")


if __name__ == "__main__":
    main()
