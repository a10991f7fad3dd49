"""Reads the arrays of an Orbax checkpoint with TensorStore, without JAX."""

import itertools
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from acot.errors import AcotError, CheckpointError, import_extra
from acot.interop.file_readers import read_document
from acot.interop.weight_mapping import SourceTensor
from acot.utils.filesystem import get_cache_directory

METADATA_FILE = "params/_METADATA"


class _Key(BaseModel):
    key: str | int


class _Value(BaseModel):
    value_type: str = "jax.Array"


class _Entry(BaseModel):
    key_metadata: list[_Key]
    value_metadata: _Value = _Value()


class _Metadata(BaseModel):
    tree_metadata: dict[str, _Entry]
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False

    def get_array_names(self) -> dict[str, str]:
        """Map each array's path in the parameter tree to its name in the store."""
        keys = (
            [str(part.key) for part in entry.key_metadata]
            for entry in self.tree_metadata.values()
            if entry.value_metadata.value_type not in ("None", "Dict", "List", "Tuple")  # Empty branches
        )
        return {
            "/".join(parts).removeprefix("params/").removesuffix("/value"): ".".join(parts) for parts in keys
        }


def is_orbax(directory: Path) -> bool:
    return (directory / METADATA_FILE).is_file()


def list_array_paths(directory: Path) -> list[str]:
    """List the parameter paths, reading only METADATA_FILE."""
    return list(read_document(directory / METADATA_FILE, _Metadata).get_array_names())


def import_tensorstore(directory: Path) -> Any:
    return import_extra("tensorstore", "orbax", f"{directory}: reading Orbax")


def open_arrays(directory: Path) -> dict[str, SourceTensor]:
    tensorstore, metadata = import_tensorstore(directory), read_document(directory / METADATA_FILE, _Metadata)
    params_directory, context, arrays = (directory / "params").absolute(), tensorstore.Context(), {}
    file_store = {"driver": "file", "path": f"{params_directory.as_posix()}/"}
    is_ocdbt = (params_directory / "manifest.ocdbt").exists()
    kvstore = {"driver": "ocdbt", "base": file_store} if is_ocdbt else file_store
    for path, name in metadata.get_array_names().items():
        spec = {
            "driver": "zarr3" if metadata.use_zarr3 else "zarr",
            "kvstore": kvstore,
            "path": name,
            # Otherwise a missing chunk would be read as zeros.
            "fill_missing_data_reads": not metadata.store_array_data_equal_to_fill_value,
        }
        with _translate_read_errors(params_directory, path):
            array = _ArrayReader(
                params_directory, path, tensorstore.open(spec, read=True, context=context).result()
            )
        arrays[path] = SourceTensor(tuple(array.store.shape), array.read, array.release)
    return arrays


@contextmanager
def _translate_read_errors(params_directory: Path, path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        status = str(error).partition(":")[0]  # The remainder is TensorStore's call stack.
        raise CheckpointError(
            f"{params_directory}: cannot read {path} ({status}). Copy the checkpoint again."
        ) from None


class _ArrayReader:
    """Reads one array, or one layer of a stacked array.

    Orbax's compressed chunks span all layers, so slicing would decompress gigabytes per layer. Instead the
    array is decompressed once, chunk by chunk, into an anonymous temporary file from which layers are read.
    """

    def __init__(self, params_directory: Path, path: str, store: Any) -> None:
        self.params_directory, self.path, self.store = params_directory, path, store
        self.cache_file: IO[bytes] | None = None

    def read(self, layer: int | None) -> Tensor:
        values = self._read_region(...) if layer is None else self._read_layer(layer)
        if values.dtype.name == "bfloat16":  # torch.from_numpy does not support this dtype.
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)

    def release(self) -> None:
        if self.cache_file:
            self.cache_file.close()
        self.cache_file = None

    def _read_region(self, region: Any) -> np.ndarray:
        with _translate_read_errors(self.params_directory, self.path):
            return self.store[region].read().result()

    def _iter_chunks(self) -> Iterator[tuple[slice, ...]]:
        steps = zip(self.store.shape, self.store.chunk_layout.read_chunk.shape, strict=True)
        return itertools.product(
            *(
                [slice(start, min(start + step, size)) for start in range(0, size, step)]
                for size, step in steps
            )
        )

    def _write_cache_file(self) -> IO[bytes]:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        # Not the system's temporary directory, which is often in memory.
        file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115
        try:
            for chunk in self._iter_chunks():
                file.write(self._read_region(chunk).view(np.uint8).data)
            file.flush()
        except OSError as error:
            raise AcotError(
                f"{get_cache_directory()}: cannot decompress {self.path}: {error.strerror}. "
                "Set ACOT_CACHE to another directory."
            ) from None
        return file

    def _read_layer(self, layer: int) -> np.ndarray:
        file = self.cache_file = self.cache_file or self._write_cache_file()
        values, offset = np.empty(self.store.shape[1:], self.store.dtype.numpy_dtype), 0
        for layers, *region in self._iter_chunks():
            shape = [part.stop - part.start for part in region]
            size = math.prod(shape) * values.itemsize
            if layers.start <= layer < layers.stop:
                file.seek(offset + (layer - layers.start) * size)
                values[tuple(region)] = np.frombuffer(file.read(size), values.dtype).reshape(shape)
            offset += (layers.stop - layers.start) * size
        return values
