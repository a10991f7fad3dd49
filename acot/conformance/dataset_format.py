"""The conformance test of a dataset reader."""

import pickle
import tempfile
from pathlib import Path

import numpy as np

from acot.config import DatasetConfig
from acot.conformance.checklist import Checklist, assert_finite_array, assert_rgb_image, assert_true
from acot.data.formats.base import DatasetReader
from acot.data.formats.registry import DATASET_FORMATS, DatasetFormat, resolve_dataset
from acot.errors import DatasetError
from acot.registry import is_target
from acot.types import Episode


def check_dataset_format(name: str, path: str | Path) -> list[str]:
    """Test a reader on the first and last episodes at `path`. `name` may be MODULE:ATTRIBUTE."""
    reader, path = DATASET_FORMATS.load(name), Path(path)
    if not path.exists():
        raise DatasetError(f"{path}: no such file or directory. Check the path to the dataset.")
    checklist, modification_times = (
        Checklist(DATASET_FORMATS.describe_entry(name)),
        _get_modification_times(path),
    )
    with checklist.run_check("can_read() accepts the dataset, and rejects other paths"):
        assert_true(reader.can_read(path), f"can_read() is false for {path}.")
        _check_foreign_paths(reader)
        if not is_target(name):  # --plugin gives a target precedence.
            detected = resolve_dataset(path)[1]
            assert_true(
                detected is reader, f"{path} is detected as {detected.__name__}, which is tried first."
            )
    with checklist.run_check("the reader lists uniquely named episodes"):
        source = reader(path, DatasetConfig())
        names = [metadata.name for metadata in source.episode_metadata]
        assert_true(0 < len(names) == len(set(names)), f"The names in episode_metadata are {names!r:.200}.")
        assert_true(source.format.strip(), "format must be the format's name.")
        assert_true({"state", "action"} <= set(source.columns), "columns must list 'state' and 'action'.")
    for index in sorted({0, len(source) - 1}):
        with checklist.run_check("episodes match the embodiment"):
            episode = source.read_episode(index)
            _check_episode(source, episode)
        with checklist.run_check("each camera has one image per frame"):
            _check_images(source, index, len(episode))
        with checklist.run_check("a pickled reader, as in a worker process, reads the same episode"):
            fingerprint = pickle.loads(pickle.dumps(source)).read_episode(index).fingerprint
            assert_true(fingerprint == episode.fingerprint, f"The values of '{episode.name}' differ.")
    with checklist.run_check("the dataset is not modified"):
        changes = sorted(_get_modification_times(path) ^ modification_times)
        assert_true(not changes, f"{changes and changes[0][0]} was written or deleted.")
    return checklist.passed_checks


def _get_modification_times(path: Path) -> set[tuple[Path, int]]:
    return {(file, file.stat().st_mtime_ns) for file in (path, *path.rglob("*")) if file.is_file()}


def _check_foreign_paths(reader: DatasetFormat) -> None:
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name, "empty")).mkdir()
        (file := Path(name, "unrelated.file")).write_bytes(bytes(range(256)))
        for path, description in ((directory, "an empty directory"), (file, "an unrelated file")):
            assert_true(not reader.can_read(path), f"can_read() is true for {description}.")


def _check_episode(source: DatasetReader, episode: Episode) -> None:
    for name, array, dimension_count in (
        ("state", episode.state, source.embodiment.state_dim),
        ("action", episode.action, source.embodiment.action_dim),
    ):
        assert_finite_array(f"The {name} of '{episode.name}'", array, (len(episode), dimension_count))
        assert_true(array.dtype == np.float32, f"The {name} must be float32, got {array.dtype}.")
    assert_true(
        not isinstance(episode.instructions, str)
        and len(episode.instructions) == len(episode)
        and all(isinstance(instruction, str) for instruction in episode.instructions),
        f"instructions must be {len(episode)} strings, one per frame, got {episode.instructions!r:.80}.",
    )


def _check_images(source: DatasetReader, index: int, frame_count: int) -> None:
    for camera in source.embodiment.cameras:
        image_count = 0
        for image_count, image in enumerate(source.iter_frames(index, camera), 1):
            assert_rgb_image(f"An image of '{camera}'", image)
            if image_count == 1:
                first_image, expected = image, image.copy()
        assert_true(
            image_count == frame_count, f"'{camera}' has {image_count} images for {frame_count} frames."
        )
        assert_true(
            np.array_equal(first_image, expected), "iter_frames() overwrites an earlier image. Copy it."
        )
    files = source.list_files(index)
    assert_true(
        isinstance(files, list) and files and all(isinstance(file, Path) and file.exists() for file in files),
        f"list_files() must return the episode's files, which key the image cache, got {files!r:.200}.",
    )
