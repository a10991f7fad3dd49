"""Reads the JSON and safetensors files of other projects, with errors that name the file."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel
from safetensors import SafetensorError

from acot.checkpoints.lazy_weights import LazyTensor
from acot.checkpoints.tensor_io import open_safetensors
from acot.data.decoding import read_text, translate_json_errors
from acot.data.limits import validate_file
from acot.errors import CheckpointError

Document = TypeVar("Document", bound=BaseModel)


def read_document(file: Path, schema: type[Document]) -> Document:
    with translate_json_errors(file):
        return schema.model_validate_json(read_text(file))


def open_tensor_file(file: Path) -> dict[str, LazyTensor]:
    validate_file(file)
    try:
        return open_safetensors(file)
    except SafetensorError as error:
        raise CheckpointError(
            f"{file}: invalid or truncated safetensors file ({error}). Copy it again."
        ) from None
