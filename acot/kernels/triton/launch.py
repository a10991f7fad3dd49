"""Launch helpers: the GPU's limits, and programmatic dependent launch (PDL).

On sm_90+, PDL lets a kernel start before its predecessor ends. Before `wait_for_predecessor`, a kernel
writes nothing, and reads only weights, flow times and RoPE factors. The last two are computed at least two
launches earlier.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class GpuTarget(NamedTuple):
    capability: int  # 80 for sm_80
    sm_count: int  # Streaming multiprocessors

    @classmethod
    def from_device(cls, device: torch.device) -> "GpuTarget":
        properties = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        return cls(capability, properties.multi_processor_count)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], target: GpuTarget, *arguments: Any, **options: Any
) -> None:
    is_dependent = target.has_dependent_launch
    kernel[grid](*arguments, PDL=is_dependent, launch_pdl=is_dependent, enable_fp_fusion=True, **options)


@triton.jit
def wait_for_predecessor(PDL: tl.constexpr) -> None:
    if PDL:  # Triton's wrappers for these instructions do not compile in 3.4, which torch 2.8 installs.
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def prefetch_slice(pointer: tl.tensor, byte_count: tl.tensor, PDL: tl.constexpr) -> None:
    """Start loading this program's slice of `byte_count` bytes into L2."""
    STRIDE: tl.constexpr = 64  # Bytes
    if PDL:
        program_index = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0)
        program_count = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
        slice_bytes = tl.cdiv(byte_count, STRIDE * program_count) * STRIDE
        start = (program_index + tl.program_id(0)) * slice_bytes
        end = tl.minimum(start + slice_bytes, byte_count)
        for offset in range(start, end, 128 * STRIDE):
            offsets = tl.minimum(offset + tl.arange(0, 128) * STRIDE, end - 1)
            addresses = pointer.to(tl.pointer_type(tl.int8)) + offsets
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1
            )
