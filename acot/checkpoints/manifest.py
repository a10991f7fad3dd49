"""A checkpoint's manifest, and the resolution of names such as `RUN@best`. Does not import torch."""

import hashlib
import json
import math
import re
import zlib
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from acot.codec.codec import Codec
from acot.codec.tokenizer import TOKENIZER_FILES, SubwordTokenizer
from acot.compatibility.signature import DataSummary, Signature
from acot.config import PAPER_SETTINGS, DatasetConfig
from acot.config.model import STORED_CONTEXT
from acot.errors import CheckpointError
from acot.monitoring.calibration import CALIBRATION_FILE
from acot.registry import PluginError
from acot.utils.filesystem import expand_user
from acot.utils.hub import download_snapshot, is_hub_uri

FORMAT_VERSION = 4  # Every field added in version 4 has a default that reproduces version 3.
# The model's settings that version 1 does not store, with the values that all its models have
VERSION_1_MODEL_DEFAULTS = PAPER_SETTINGS | {"tiny_vision": "modulated"}
MANIFEST_FILE = "checkpoint.json"
SETTINGS_FILE = "settings.json"  # In the run directory
# Kinds of tensor file, each named KIND.safetensors or KIND-*.safetensors. Inference needs the first two.
MODEL_KIND, FROZEN_KIND, TRAINING_KIND = "model", "frozen", "training"
# An ONNX export has these files instead.
ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE = "network.onnx", "network.data"
SHARED_CODEC_KEYS = ("model", "tokenizer")  # Equal for all embodiments, so stored once
THUMBNAIL_TOLERANCE = 6  # In uint8 levels

FileName = Annotated[str, Field(pattern=r"^[\w-]+(\.\w+)?$")]


class CorruptCheckpointError(CheckpointError):
    def __init__(self, path: Path, cause: str) -> None:
        self.description = f"{path}: the checkpoint is corrupt: {cause}."
        super().__init__(f"{self.description} Copy or export it again, or use an earlier one (RUN@STEP).")


class TrainingDatasetInfo(BaseModel):
    layout: str
    settings: DatasetConfig
    episodes: list[str]  # Fingerprints of the training and validation episodes
    corrected: dict[str, Any] = {}  # The image and column settings that `data convert` had applied
    declared: dict[str, Any] = {}  # The files' own metadata, by the setting that overrides it


class TrainedEmbodiment(BaseModel):
    """A robot, a control frequency and a set of cameras that a checkpoint was trained on."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    codec: Codec
    data_summary: DataSummary
    dataset_indices: list[int]  # Into `Manifest.datasets`

    @property
    def name(self) -> str:
        return self.codec.layout.name if self.codec.layout else self.codec.embodiment.robot

    @property
    def signature(self) -> Signature:
        return Signature.from_codec(self.codec, self.data_summary)


class ExportInfo(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal["safetensors", "onnx"]
    precision: Literal["float32", "bfloat16", "int8"]


class Ancestry(BaseModel):
    """Fingerprints of the episodes used by all earlier runs that produced a run's initial weights."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    trained_on: list[str] = []
    held_out: list[str] = []
    sketches: list[str] = []  # MinHash sketches of the `trained_on` episodes. Added in format 4.
    is_complete: bool = True  # False if an ancestor was trained outside acot, on unknown episodes


class RunInputs(BaseModel):
    """Identifies the inputs of a run that episode fingerprints do not cover."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    instructions_digest: str  # A hash of every frame's instruction
    thumbnails: str  # Hexadecimal uint8 pixels. Unlike a digest, they tolerate another decoder's rounding.
    start_weights_id: str | None = None  # None without train.start

    def find_changes(self, current: "RunInputs") -> list[str]:
        pixel_pairs = zip(bytes.fromhex(self.thumbnails), bytes.fromhex(current.thumbnails), strict=False)
        is_changed = {
            "the instructions have changed": self.instructions_digest != current.instructions_digest,
            "the images have changed": any(abs(old - new) > THUMBNAIL_TOLERANCE for old, new in pixel_pairs),
            "train.start has different weights": self.start_weights_id != current.start_weights_id,
        }
        return [description for description in is_changed if is_changed[description]]


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    codec: Codec  # If co-trained, that of the first or the selected embodiment
    embodiments: list[TrainedEmbodiment] = []  # Empty unless co-trained. Added in format 4.
    step: int = 0
    datasets: list[TrainingDatasetInfo] = []
    # Once an embodiment is selected, the datasets of the others. Not stored.
    other_datasets: list[TrainingDatasetInfo] = Field(default=[], exclude=True)
    validation: dict[str, float] = {}  # Empty when it was not validated
    trained_on: list[str] = []  # Fingerprints of this run's training episodes, excluding ancestors'
    sketches: list[str] = []  # Sketches of the `trained_on` episodes: see acot.data.sketches
    ancestry: Ancestry = Ancestry()
    data_summary: DataSummary = DataSummary()
    inputs: RunInputs | None = None  # None for an imported checkpoint, and before version 4
    export: ExportInfo | None = None  # None unless `acot export` wrote it
    checksums: dict[FileName, int] = {}  # CRC-32 of every other file, and of the codec

    @property
    def is_onnx(self) -> bool:
        return self.export is not None and self.export.format == "onnx"

    @property
    def signature(self) -> Signature:
        return Signature.from_codec(self.codec, self.data_summary)

    @property
    def embodiment_name(self) -> str | None:
        """That of `codec`. None unless co-trained."""
        return self.codec.layout.name if self.codec.layout else None

    @property
    def is_training_data_known(self) -> bool:
        """False for an imported checkpoint, and for every checkpoint that was fine-tuned from one."""
        return bool(self.datasets) and self.ancestry.is_complete

    def list_embodiments(self) -> list[TrainedEmbodiment]:
        """`embodiments`, or the only one of a checkpoint that is not co-trained."""
        indices = list(range(len(self.datasets)))
        return self.embodiments or [
            TrainedEmbodiment.model_construct(
                codec=self.codec, data_summary=self.data_summary, dataset_indices=indices
            )
        ]

    def compute_ancestry(self) -> Ancestry:
        """This run's episodes merged with its ancestors'."""
        trained_on = {*self.trained_on, *self.ancestry.trained_on}
        episodes = set(self.ancestry.held_out).union(*(dataset.episodes for dataset in self.datasets))
        return Ancestry(
            trained_on=sorted(trained_on),
            held_out=sorted(episodes - trained_on),
            sketches=sorted({*self.sketches, *self.ancestry.sketches}),
            is_complete=self.is_training_data_known,
        )

    def compute_weights_id(self) -> str:
        """Identifies the policy's weights and codec, wherever the checkpoint is stored."""
        # Loading an older imported checkpoint can set these, which changes its plans but not its checksums.
        conventions = {"adapt_to_pi": self.codec.adapt_to_pi, "padding_pixel": self.codec.model.padding_pixel}
        variant = {**conventions, "embodiment": self.embodiment_name}
        content = self.checksums | {name: value for name, value in variant.items() if value}
        return hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=8).hexdigest()

    def list_files(self, *kinds: str) -> list[str]:
        if self.is_onnx:
            raise CheckpointError(
                "An ONNX export supports only inference. Use the checkpoint that it was exported from, "
                "or a safetensors export."
            )
        return [name for name in self.checksums if name.startswith(kinds)]


def write_manifest(directory: Path, manifest: Manifest, checksums: dict[str, int]) -> None:
    stored = manifest.model_dump(mode="json")
    for embodiment, key in product(stored["embodiments"], SHARED_CODEC_KEYS):
        del embodiment["codec"][key]
    stored["checksums"] = checksums | {"codec": _compute_codec_checksum(stored)}
    if isinstance(tokenizer := manifest.codec.tokenizer, SubwordTokenizer):
        (directory / TOKENIZER_FILES[tokenizer.kind]).write_bytes(tokenizer.content)
        stored["checksums"][TOKENIZER_FILES[tokenizer.kind]] = zlib.crc32(tokenizer.content)
    (directory / MANIFEST_FILE).write_text(json.dumps(stored, indent=1), encoding="utf-8")


def _compute_codec_checksum(stored: dict[str, Any]) -> int:
    """Covers the statistics and the model's settings, where one corrupt digit would change the actions."""
    content = [stored["codec"], stored["datasets"], *filter(None, map(stored.get, ("export", "embodiments")))]
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(
                f"{path}: format version {version} comes from a newer release. Upgrade acot."
            )
        if stored["checksums"]["codec"] != _compute_codec_checksum(stored):
            raise CorruptCheckpointError(path, "it changed since it was saved")
        if name := TOKENIZER_FILES.get(stored["codec"]["tokenizer"]["kind"]):
            verify_checksum(directory / name, stored["checksums"][name])
            stored["codec"]["tokenizer"]["content"] = (directory / name).read_bytes()
        for embodiment, key in product(stored.get("embodiments", ()), SHARED_CODEC_KEYS):
            embodiment["codec"][key] = stored["codec"][key]
        if version == 1:
            stored["codec"]["model"] |= VERSION_1_MODEL_DEFAULTS
        if version < 4 and _is_fine_tuned(directory):  # These versions did not record the parent's episodes.
            stored["ancestry"] = Ancestry(is_complete=False)
        manifest = Manifest.model_validate(
            stored | {"format_version": FORMAT_VERSION}, context=STORED_CONTEXT
        )
        if version < 4 and not manifest.datasets:  # An imported checkpoint with no stored conventions
            return manifest.model_copy(update={"codec": manifest.codec.infer_conventions(manifest.is_onnx)})
        return manifest
    except FileNotFoundError:
        raise CorruptCheckpointError(path, "the file is missing") from None
    except PluginError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        raise CorruptCheckpointError(
            path, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        ) from None
    except (ValueError, TypeError, KeyError):
        raise CorruptCheckpointError(path, "it is not a valid manifest") from None


def _is_fine_tuned(checkpoint: Path) -> bool:
    """Whether the run that contains `checkpoint` had a train.start. False outside a run directory."""
    parent = checkpoint.resolve().parent
    with suppress(OSError, ValueError, TypeError, KeyError):
        if parent.name == "checkpoints":
            return bool(json.loads(parent.with_name(SETTINGS_FILE).read_bytes())["train"]["start"])
    return False


def compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def verify_checksum(path: Path, expected: int | None) -> None:
    if not path.is_file():
        raise CorruptCheckpointError(path, "the file is missing")
    if compute_checksum(path) != expected:
        raise CorruptCheckpointError(path, "the file was truncated or changed since it was saved")


def get_checkpoint_directory(run_directory: Path, step: int) -> Path:
    return run_directory / "checkpoints" / f"step-{step:07d}"


def list_saved_steps(run_directory: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d{7,})", path.name) for path in run_directory.glob("checkpoints/step-*"))
    return sorted(int(match[1]) for match in matches if match)


def find_best_step(run_directory: Path) -> int | None:
    """The step with the highest closed-loop success rate, then with the lowest held-out action RMSE.

    None if no checkpoint has either metric. Corrupt checkpoints are skipped.
    """
    ranks = {}
    for step in reversed(list_saved_steps(run_directory)):  # The later step wins a tie.
        with suppress(CorruptCheckpointError):
            if metrics := read_manifest(get_checkpoint_directory(run_directory, step)).validation:
                ranks[step] = -metrics.get("success_rate", -1), metrics.get("action_rmse", math.inf)
    return min(ranks, key=ranks.__getitem__, default=None)


def find_checkpoint(name: str) -> Path:
    """Resolve a checkpoint, a run (its newest step), `RUN@best`, `RUN@STEP` or `hf://owner/name`."""
    if is_hub_uri(name):
        # Fetch the manifest first, to reject a model in another format before downloading its weights.
        if not (download_snapshot(name, "model", [MANIFEST_FILE]) / MANIFEST_FILE).is_file():
            raise CheckpointError(
                f"{name}: it contains no {MANIFEST_FILE}. `acot import` converts other checkpoints."
            )
        weight_patterns = [f"{MODEL_KIND}*", f"{FROZEN_KIND}*", ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE]
        return download_snapshot(
            name, "model", [MANIFEST_FILE, *weight_patterns, "tokenizer.*", CALIBRATION_FILE]
        )
    path, selector = expand_user(name), ""
    if not path.exists() and "@" in path.name:
        run_directory, _, selector = str(path).rpartition("@")
        path = Path(run_directory)
    if not path.exists():
        raise CheckpointError(
            f"{path}: no such checkpoint or run directory. `acot train` or `acot demo` creates one."
        )
    if not path.is_dir():
        raise CheckpointError(f"{path}: expected a checkpoint or run directory, got a file.")
    if not selector and any(
        (path / file).exists() for file in (MANIFEST_FILE, f"{MODEL_KIND}.safetensors", ONNX_GRAPH_FILE)
    ):
        return path
    if not (steps := list_saved_steps(path)):
        raise CheckpointError(
            f"{path}: the directory contains no {MANIFEST_FILE} and no checkpoints/step-* directory. "
            "`acot import` converts other checkpoints."
        )
    if selector == "best":
        step = find_best_step(path)
    elif selector:
        step = int(selector) if selector.isdecimal() else None
    else:
        step = steps[-1]
    if step not in steps:
        reason = (
            "no episode was held out, so there is no best checkpoint"
            if selector == "best"
            else f"there is no step '{selector}'"
        )
        raise CheckpointError(f"{path}: {reason}. Saved steps: {', '.join(map(str, steps))}.")
    return get_checkpoint_directory(path, step)
