"""Writing and strict loading of sharded safetensors files. Nothing is pickled.

A tensor is stored under its name, or as one shard per rank under NAME@FIRST_ROW. A matrix NAME.weight may
have a LoRA update in NAME.lora_up and NAME.lora_down, or be int8 with NAME.weight_scale, as
`acot.kernels.quantization` defines.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from acot.checkpoints.lazy_weights import LazyTensor, LazyWeights, find_shape_mismatches, format_mismatches
from acot.checkpoints.manifest import (
    FROZEN_KIND,
    MANIFEST_FILE,
    MODEL_KIND,
    CorruptCheckpointError,
    Manifest,
    compute_checksum,
    verify_checksum,
)
from acot.codec.codec import Codec
from acot.kernels.quantization import dequantize_int8, quantize_int8
from acot.model.backbone import DataShape
from acot.model.network import COMPONENTS, Network
from acot.model.precision import cast_frozen_weights
from acot.model.weight_dtypes import resolve_weight_dtypes
from acot.utils.process_pool import count_available_cpus

MAX_FILE_BYTES = 2**29  # A new file starts at this size, which bounds the host memory of a save.

NamedTensors = Iterable[tuple[str, Tensor]]


def build_meta_network(codec: Codec) -> Network:
    """The parameters have shapes, but no storage."""
    vocabulary = codec.model.vocabulary or codec.tokenizer.vocabulary_size
    shape = DataShape(codec.camera_slots, codec.state_width, codec.action_width, vocabulary)
    return Network(codec.model, shape, meta_components=COMPONENTS)


def write_tensors(directory: Path, kind: str, tensors: NamedTensors, rank: int = 0) -> dict[str, int]:
    """Write and fsync one or more files. Return their checksums by file name."""
    checksums = {}
    for file_index, group in enumerate(_group_by_file(tensors)):
        path = directory / f"{kind}{f'-{rank}-{file_index}' if rank or file_index else ''}.safetensors"
        path.touch()
        mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask.
        try:
            save_file(group, path)
        except SafetensorError as error:
            raise OSError(f"cannot write {path.name}: {error}") from None
        group.clear()
        path.chmod(mode)
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        checksums[path.name] = compute_checksum(path)
    return checksums


def create_hard_links(source_directory: Path, target_directory: Path, names: Iterable[str]) -> None:
    """Hard links take no space, and keep each directory self-contained."""
    for name in names:
        try:
            (target_directory / name).hardlink_to(source_directory / name)
        except OSError:  # Not every file system supports hard links.
            shutil.copyfile(source_directory / name, target_directory / name)


def _group_by_file(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    group, byte_count = {}, 0
    for name, tensor in tensors:
        group[name] = tensor.detach().cpu().contiguous()
        if (byte_count := byte_count + tensor.nbytes) >= MAX_FILE_BYTES:
            yield group
            group, byte_count = {}, 0
    if group:
        yield group


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    # With a memory map, every tensor that was read would stay in the process's resident memory.
    reader = safe_open(path, "pt", backend="pread")
    names = reader.keys()
    return {
        name: LazyTensor(tuple(reader.get_slice(name).get_shape()), partial(reader.get_tensor, name))
        for name in names
    }


def open_tensors(directory: Path, manifest: Manifest, *kinds: str) -> dict[str, LazyTensor]:
    """Verify the files of `kinds`, and return their tensors with the shards of all ranks concatenated."""
    shards: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    names = manifest.list_files(*kinds)
    # A ThreadPoolExecutor would reject tasks after the main thread has exited.
    with ThreadPool(min(count_available_cpus(), len(names) or 1)) as pool:
        list(pool.imap(lambda name: verify_checksum(directory / name, manifest.checksums[name]), names))
    for name in names:
        for key, tensor in open_safetensors(directory / name).items():
            tensor_name, _, offset = key.partition("@")
            shards[tensor_name][int(offset or 0)] = tensor
    return {
        name: _concatenate_shards([tensor_shards[offset] for offset in sorted(tensor_shards)])
        for name, tensor_shards in shards.items()
    }


def _concatenate_shards(shards: list[LazyTensor]) -> LazyTensor:
    if len(shards) == 1:
        return shards[0]
    shape = (sum(shard.shape[0] for shard in shards), *shards[0].shape[1:])
    return LazyTensor(shape, lambda: torch.cat([shard.read() for shard in shards]))


def open_policy_weights(
    directory: Path, manifest: Manifest, device: torch.device | None = None
) -> dict[str, LazyTensor]:
    """Return the EMA weights, with any LoRA update merged on `device`, after validating their shapes."""
    weights = open_tensors(directory, manifest, MODEL_KIND, FROZEN_KIND)
    for layer in [name.removesuffix(".weight") for name in weights]:
        if f"{layer}.lora_up" in weights and f"{layer}.lora_down" in weights:
            matrix, up, down = (weights.pop(f"{layer}.{part}") for part in ("weight", "lora_up", "lora_down"))
            weights[f"{layer}.weight"] = LazyTensor(
                matrix.shape, partial(_merge_lora, matrix, up, down, device)
            )
        if f"{layer}.weight_scale" in weights:
            quantized, scales = weights[f"{layer}.weight"], weights.pop(f"{layer}.weight_scale")
            weights[f"{layer}.weight"] = LazyTensor(
                quantized.shape, partial(_read_dequantized, quantized, scales)
            )
    expected_shapes = {
        name: weight.shape for name, weight in build_meta_network(manifest.codec).named_parameters()
    }
    if mismatches := find_shape_mismatches(
        {name: tensor.shape for name, tensor in weights.items()}, expected_shapes
    ):
        raise CorruptCheckpointError(
            directory, f"the tensors do not match {MANIFEST_FILE}:{format_mismatches(mismatches)}"
        )
    return weights


def _merge_lora(matrix: LazyTensor, up: LazyTensor, down: LazyTensor, device: torch.device | None) -> Tensor:
    return matrix.read().to(device).float().addmm_(up.read().to(device), down.read().to(device))


def _read_dequantized(quantized: LazyTensor, scales: LazyTensor) -> Tensor:
    return dequantize_int8(quantized.read(), scales.read())


def convert_weights(precision: str, codec: Codec, weights: LazyWeights) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors to store. Loaded at `precision`, they give the same plans as `weights`."""
    for name, dtype in resolve_weight_dtypes(build_meta_network(codec), precision).items():
        if dtype == torch.int8:
            yield from zip((name, f"{name}_scale"), quantize_int8(weights[name].read()), strict=True)
        else:
            yield name, weights[name].read().to(dtype)


@torch.no_grad()
def load_network(directory: Path, manifest: Manifest, device: torch.device, dtype: torch.dtype) -> Network:
    """Load the network with its training modules, without a random initialization."""
    weights = open_policy_weights(directory, manifest)
    network = build_meta_network(manifest.codec).requires_grad_(False)
    cast_frozen_weights(dtype, network)
    # Load the largest first, while there is memory for a temporary copy.
    parameters = sorted(network.named_parameters(), key=lambda item: -item[1].numel())
    state_dict = {name: weights[name].read().to(device, parameter.dtype) for name, parameter in parameters}
    network.load_state_dict(state_dict, assign=True)
    return network
