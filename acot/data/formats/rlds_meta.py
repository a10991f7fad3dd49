"""The TFDS metadata of an RLDS dataset: dataset_info.json and features.json."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt
from pydantic.alias_generators import to_camel

from acot.data.decoding import read_text, translate_json_errors
from acot.errors import DatasetError

INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
STEPS_KEY = "steps"

FeatureKind = Literal["numeric", "rgb_image", "other_image", "text"]


class _CamelCaseModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Split(_CamelCaseModel):
    name: str
    shard_lengths: list[NonNegativeInt] = []  # Episodes per shard
    filepath_template: str = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

    def get_shard_name(self, dataset_name: str, index: int) -> str:
        placeholders = {
            "SHARD_X_OF_Y": "{SHARD_INDEX}-of-{NUM_SHARDS}",
            "DATASET": dataset_name,
            "SPLIT": self.name,
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": f"{index:05d}",
            "NUM_SHARDS": f"{len(self.shard_lengths):05d}",
        }
        name = self.filepath_template
        for key, value in placeholders.items():
            name = name.replace(f"{{{key}}}", value)
        return Path(name).name


class Info(_CamelCaseModel):
    name: str
    file_format: str = "tfrecord"
    splits: list[Split] = []


class _Shape(_CamelCaseModel):
    dimensions: list[int] = []  # -1 for a variable size


class _Tensor(_CamelCaseModel):
    shape: _Shape = _Shape()
    dtype: str = "uint8"
    encoding: str = "none"


class _FeaturesDict(_CamelCaseModel):
    features: dict[str, "_Node"] = {}


class _Sequence(_CamelCaseModel):
    feature: "_Node"


class _Node(_CamelCaseModel):
    features_dict: _FeaturesDict | None = None
    sequence: _Sequence | None = None
    tensor: _Tensor | None = None
    image: _Tensor | None = None
    text: object = None


@dataclass(frozen=True)
class Feature:
    """The schema of one feature of an RLDS step."""

    kind: FeatureKind
    shape: tuple[int, ...] = ()
    dtype: str = ""
    encoding: str = "bytes"  # "image": an image file per step. "none": one flat list for all steps.

    @property
    def width(self) -> int:
        return math.prod(self.shape)


def read_info(directory: Path) -> Info:
    file = directory / INFO_FILE
    with translate_json_errors(file):
        info = Info.model_validate_json(read_text(file))
    if info.file_format != "tfrecord":
        raise DatasetError(f"{file}: fileFormat is {info.file_format!r}. Build the dataset as 'tfrecord'.")
    return info


def read_features(directory: Path) -> dict[str, Feature]:
    """Return the features of a step by record key, such as steps/observation/state."""
    file = directory / FEATURES_FILE
    with translate_json_errors(file):
        root = _Node.model_validate_json(read_text(file)).features_dict
    steps = root.features.get(STEPS_KEY) if root else None
    if steps is None or steps.sequence is None:
        raise DatasetError(
            f"{file}: there is no sequence '{STEPS_KEY}', so this is not RLDS as current TFDS writes it."
        )
    return dict(sorted(_flatten_features(STEPS_KEY, steps.sequence.feature)))


def _flatten_features(key: str, node: _Node) -> Iterator[tuple[str, Feature]]:
    if node.features_dict:
        for name, child in node.features_dict.features.items():
            yield from _flatten_features(f"{key}/{name}", child)
    elif node.text is not None or (node.tensor and node.tensor.dtype in ("string", "str", "object")):
        yield key, Feature("text")
    elif tensor := node.image or node.tensor:
        shape, encoding = tuple(tensor.shape.dimensions), "image" if node.image else tensor.encoding.lower()
        has_static_shape = min(shape, default=1) > 0
        if len(shape) == 3 and shape[2] == 3 and tensor.dtype == "uint8" and (node.image or has_static_shape):
            yield key, Feature("rgb_image", shape, tensor.dtype, encoding)
        elif node.image or len(shape) == 3:
            yield key, Feature("other_image")
        elif has_static_shape and tensor.dtype.startswith(("float", "int", "uint", "bool")):
            yield key, Feature("numeric", shape, tensor.dtype, encoding)
