"""Cross-compile a template's inference kernels without a GPU, and print each one's shared memory size.

Usage: python -m tests.kernels.compile_kernels TEMPLATE CAPABILITY SM_COUNT
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from acot.bench.target import open_benchmark_target
from acot.checkpoints.lazy_weights import LazyTensor
from acot.checkpoints.tensor_io import build_meta_network
from acot.inference import optimization
from acot.inference.buckets import Bucket, create_probe, repeat_probe
from acot.inference.cuda_graphs import sample_actions
from acot.inference.fused import copy_with_triton_kernels
from acot.kernels import cpu
from acot.kernels.triton.launch import GpuTarget

META = torch.device("meta")
BUCKETS = (Bucket(1, 1, 32), Bucket(1, 4, 32), Bucket(32, 1, 32))


def compile_kernels(template, target):
    shared_bytes = {}

    def compile_launch(kernel, grid):
        def compile_kernel(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            shared_bytes[f"{compiled.name} {options}"] = compiled.metadata.shared

        return compile_kernel

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", target.capability, 32),
        )
    )
    triton.JITFunction.__getitem__ = compile_launch
    cpu.has_bfloat16 = lambda _: True
    path = Path(__file__).parents[2] / "templates" / f"{template}.toml"
    network = build_meta_network(
        open_benchmark_target(path, ["model.depth=2", "model.vision_depth=1"], True).codec
    )
    weights = {name: LazyTensor(weight.shape, weight.detach) for name, weight in network.named_parameters()}
    torch_network = optimization.optimize_for_inference(network, weights, META, "bfloat16", 1)
    fused_network = copy_with_triton_kernels(torch_network, torch.bfloat16, target)
    for bucket in BUCKETS:
        arrays = repeat_probe(create_probe(torch_network, 2, range(20)), bucket)[0]
        sample_actions(fused_network, 1, *(torch.as_tensor(array, device=META) for array in arrays))
    return shared_bytes


if __name__ == "__main__":
    print(json.dumps(compile_kernels(sys.argv[1], GpuTarget(*map(int, sys.argv[2:])))))
