"""The contract that every dataset reader must satisfy, and format detection."""

import pickle
from functools import partial

import numpy as np
import pytest

from acot.config import Config
from acot.data.formats import registry
from acot.data.formats.base import DatasetReader
from acot.data.prepare import prepare_training_data
from acot.errors import ConfigError, DatasetError
from acot.registry import Registry
from acot.types import EpisodeMetadata
from tests.data import bags, layouts, replay_buffers
from tests.data.builders import ARM, create_random_episode, write_aloha
from tests.data.layouts import (
    FRAME_COUNT,
    assert_images_close,
    collect_episode_errors,
    compute_marker,
    create_scene_image,
    create_video,
    format_problems,
    open_with_config,
)
from tests.test_registry import install_plugin  # noqa: F401

# (writer, format, camera that shows the scene, frame offset of the action's marker)
LAYOUTS = {
    "cobot magic": (layouts.write_cobot, "aloha hdf5", "cam_high", 0),
    "robotwin": (layouts.write_robotwin, "robotwin hdf5", "head_camera", 1),
    "newer robotwin": (layouts.write_newer_robotwin, "robotwin hdf5", "cam_head", 1),
    "libero": (layouts.write_libero, "libero hdf5", "agentview_rgb", 0),
    "replayed libero": (partial(layouts.write_libero, original=False), "libero hdf5", "agentview_rgb", 0),
    "robomimic": (layouts.write_robomimic, "robomimic hdf5", "agentview_image", 0),
    "vlabench": (layouts.write_vlabench, "vlabench hdf5", "front", 0),
    "agibot": (layouts.write_agibot, "agibot world", "head", 0),
    "rlds": (layouts.write_rlds, "rlds tfrecord", "image", 0),
    "push-t": (replay_buffers.write_push_t, "zarr replay buffer", "img", 0),
    "umi": (replay_buffers.write_umi, "zarr replay buffer", "camera0_rgb", 1),
    "ros": (bags.write_bags, "ros2 bag", "front", 0),
}


def get_required_settings(layout):
    return {"color_order": "bgr"} if layout == "cobot magic" else {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reader_aligns_images_with_rows(tmp_path, layout):
    write, _, camera, action_offset = LAYOUTS[layout]
    write(tmp_path)
    data = prepare_training_data(
        Config(
            data={"path": tmp_path, "cameras": [camera], "instruction": "go", **get_required_settings(layout)}
        )
    )
    episodes, frames = np.divmod(np.arange(2 * FRAME_COUNT), FRAME_COUNT)
    np.testing.assert_allclose(data.frames.state[:, 0], compute_marker(episodes, frames), rtol=1e-6)
    np.testing.assert_allclose(
        data.frames.action[:, 0], compute_marker(episodes, frames + action_offset), rtol=1e-6
    )

    samples = data.load_batch(np.arange(2 * FRAME_COUNT))
    images, size = samples.inputs[0][:, 0], data.codec.model.image_size
    colors = [create_scene_image(*location)[-1, -1] for location in zip(episodes, frames, strict=True)]
    np.testing.assert_allclose(images[:, size * 2 // 3, size * 5 // 6], colors, atol=6)
    assert images[:, size // 3, size // 6].min() > 240
    assert np.isfinite(samples.actions).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reader_ignores_unrelated_files_and_is_picklable(tmp_path, layout):
    write, name, camera, _ = LAYOUTS[layout]
    root = tmp_path / "演示 [1]"
    write(root)
    for file in [path for path in root.rglob("*") if path.is_file()]:
        for unrelated_name in (f"._{file.name}", "notes.txt"):
            (file.parent / unrelated_name).write_text("unrelated")
        if file.suffix in (".h5", ".hdf5", ".mp4") or file.parent.name in ("task_info", "instructions"):
            file.rename(file.with_suffix(file.suffix.upper()))

    dataset = pickle.loads(pickle.dumps(open_with_config(root, **get_required_settings(layout))))
    assert (dataset.format, len(dataset), collect_episode_errors(dataset)) == (name, 2, {})
    assert bool(dataset.read_episode(1).instructions[0]) == (
        layout not in ("cobot magic", "robomimic", "push-t", "umi")
    )
    assert_images_close(dataset.iter_frames(1, camera), create_video(1))


def test_detection_selects_majority_hdf5_format(tmp_path):
    write_aloha(layouts.write_robotwin(tmp_path) / "data/converted.hdf5")
    dataset = open_with_config(tmp_path)
    assert (dataset.format, len(dataset)) == ("robotwin hdf5", 2)
    assert "skipped: data/converted.hdf5" in format_problems(dataset)


class SeedReader(DatasetReader):
    """A third-party reader. Its .seed file contains the seed of one random episode."""

    format = "seed"

    @classmethod
    def can_read(cls, path):
        return path.suffix == ".seed"

    def __init__(self, path, config):
        super().__init__(path, config)
        self.embodiment, self.columns = ARM, {"state": ["state"], "action": ["action"]}
        self.episode_metadata.append(EpisodeMetadata(path.name, 0))

    def read_episode(self, index):
        return create_random_episode(seed=int(self.path.read_text()))[0]


def test_detection_includes_plugin_readers(tmp_path, monkeypatch, install_plugin):  # noqa: F811
    install_plugin({"acot.dataset_formats": f"Seed = {__name__}:SeedReader"})
    formats = registry.DATASET_FORMATS  # This registry caches its entry points, so use a copy.
    monkeypatch.setattr(registry, "DATASET_FORMATS", Registry(formats.kind, formats.group, formats.built_in))
    (file := tmp_path / "episode.seed").write_text("3")
    assert open_with_config(file).read_episode(0).fingerprint == create_random_episode(seed=3)[0].fingerprint
    with pytest.raises(ConfigError, match="this format has no splits"):
        open_with_config(file, split="train")
    with pytest.raises(DatasetError, match=r"unknown dataset format\. acot reads LeRobot, .*RLDS, .*Seed"):
        open_with_config(tmp_path)
