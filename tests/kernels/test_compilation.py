"""The kernels compile for real GPUs at the templates' sizes. The interpreter does not check that."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Compute capability, multiprocessors, and shared memory per block
GPUS = {"H100": (90, 132, 232_448), "A100": (80, 108, 166_912), "RTX 4090": (89, 128, 101_376)}


@pytest.mark.skipif(not os.environ.get("ACOT_COMPILE_KERNELS"), reason="set ACOT_COMPILE_KERNELS=1")
@pytest.mark.parametrize("template", ["pi05", "smolvlm"])
@pytest.mark.parametrize("gpu_name", GPUS)
def test_kernels_compile_and_fit_in_shared_memory(gpu_name, template):
    completed = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_kernels", template, *map(str, GPUS[gpu_name][:2])],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    )
    shared_bytes = json.loads(completed.stdout)
    assert {name.split()[0] for name in shared_bytes} >= {
        "compute_linear_kernel",
        "compute_attention_kernel",
        "normalize_kernel",
    }
    assert {name: size for name, size in shared_bytes.items() if size > GPUS[gpu_name][2]} == {}
