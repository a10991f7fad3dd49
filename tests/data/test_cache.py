import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from acot.codec.codec import Codec, resize_with_padding
from acot.codec.rotations import Rotation, Rotations
from acot.codec.statistics import Statistics
from acot.codec.tokenizer import WordTokenizer
from acot.config import DatasetConfig, ModelConfig
from acot.data.cache import build_image_cache
from acot.data.dataset import open_dataset
from acot.data.dataset_statistics import compute_statistics
from acot.data.frames import FrameFile
from acot.data.sampling import FrameSubset
from acot.data.validation import validate_dataset
from acot.errors import AcotError
from acot.types import DatasetProblem, Observation, ignore_progress
from tests.conftest import snapshot_files
from tests.data.builders import (
    ARM,
    create_random_episode,
    prepare_test_data,
    read_all_images,
    use_workers,
    write_acot_dataset,
    write_lerobot,
)

FRAME_COUNT = 5
# Waits for EOF on stdin, then prepares ./data and prints one dot per cached episode.
PREPARE_PROGRAM = """
import os, sys
from tests.data.builders import prepare_test_data

def report_progress(stage, done, total, note):
    if stage == "Caching images":
        print(".", end="", flush=True)
        if done == int(sys.argv[1]):
            os.kill(os.getpid(), 9)

print("ready", flush=True)
sys.stdin.read()
prepare_test_data(os.path.abspath("data"), progress=report_progress)
"""


@pytest.fixture
def dataset_path(tmp_path, monkeypatch):
    monkeypatch.setenv("ACOT_CACHE", str(tmp_path / "cache"))
    return write_acot_dataset(tmp_path / "data", 6, frames=FRAME_COUNT)


def count_rebuilt_episodes(path, **settings):
    """Return the number of episodes that were cached, after asserting that all cached images are correct."""
    stages = []
    training_data = prepare_test_data(path, progress=lambda stage, *_: stages.append(stage), **settings)
    (dataset,), size = training_data.datasets, training_data.codec.model.image_size
    expected = [
        [resize_with_padding(image, size) for image in cameras]
        for index in range(len(dataset))
        for cameras in read_all_images(dataset, index).swapaxes(0, 1)
    ]
    np.testing.assert_array_equal(training_data.load_images(np.arange(len(expected))), expected)
    return stages.count("Caching images")


def find_cache_file(dataset_path):
    (file,) = dataset_path.parent.glob("cache/*/pictures.pack")
    return file


def start_prepare_process(dataset_path, kill_after_count=0):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", PREPARE_PROGRAM, str(kill_after_count)],
        cwd=dataset_path.parent,
        env=environment,
        **pipes,
    )


def test_cache_is_reused_if_pixels_are_unchanged(dataset_path):
    assert count_rebuilt_episodes(dataset_path) == 6
    for settings in (
        {},
        {"instruction": "wave"},
        {"relative": False},
        {"action_dims": [0]},
        {"exclude": [1]},
    ):
        assert count_rebuilt_episodes(dataset_path, **settings) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"rotate": 90},
        {"rotate": {"top": 180}},
        {"cameras": ["top"]},
        {"cameras": ["top", "wrist"]},
        {"cameras": {"wrist": "top", "top": "wrist"}},
        {"model": {"image_size": 24}},
    ],
)
def test_cache_is_rebuilt_if_setting_changes_pixels(dataset_path, settings):
    count_rebuilt_episodes(dataset_path)
    assert count_rebuilt_episodes(dataset_path, **settings) == 6
    assert count_rebuilt_episodes(dataset_path, **settings) == 0


def test_cache_is_rebuilt_if_color_order_changes(dataset_path):
    root = write_lerobot(dataset_path.parent / "lerobot", "v3.0")
    assert [count_rebuilt_episodes(root), count_rebuilt_episodes(root, color_order="bgr")] == [3, 3]


def test_cache_rebuilds_only_new_and_modified_episodes(dataset_path):
    count_rebuilt_episodes(dataset_path)
    file = dataset_path / "episode_00000.h5"
    before = file.stat()
    write_acot_dataset(dataset_path, 1, change=lambda _, __, images: images["top"].sort(), frames=FRAME_COUNT)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` and rsync do
    assert count_rebuilt_episodes(dataset_path) == 1
    shutil.copy(file, dataset_path / "a new first.h5")
    (dataset_path / "episode_00003.h5").unlink()
    assert count_rebuilt_episodes(dataset_path) == 1


def test_cache_compaction_preserves_existing_memory_maps(dataset_path):
    running_data = prepare_test_data(dataset_path)
    images, size = running_data.load_images(np.arange(30)), find_cache_file(dataset_path).stat().st_size
    for seed in (10, 20):
        assert (
            count_rebuilt_episodes(write_acot_dataset(dataset_path, 6, first_seed=seed, frames=FRAME_COUNT))
            == 6
        )
    assert find_cache_file(dataset_path).stat().st_size == size
    np.testing.assert_array_equal(running_data.load_images(np.arange(30)), images)


def test_cache_build_in_parallel_matches_source(dataset_path, monkeypatch):
    use_workers(monkeypatch)
    assert count_rebuilt_episodes(dataset_path) == 6


def test_cache_build_resumes_after_interrupt(dataset_path):
    def interrupt_build(stage, done_count, total, note):
        if (stage, done_count) == ("Caching images", 4):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare_test_data(dataset_path, progress=interrupt_build)
    assert count_rebuilt_episodes(dataset_path) == 2


def test_cache_build_resumes_after_kill(dataset_path):
    process = start_prepare_process(dataset_path, kill_after_count=2)
    process.communicate(timeout=120)
    assert process.returncode == -9
    assert count_rebuilt_episodes(dataset_path) == 4
    assert sorted(
        path.name for path in find_cache_file(dataset_path).parent.iterdir() if path.name != "lock"
    ) == ["pictures.pack"]


def test_cache_is_built_once_by_concurrent_processes(dataset_path):
    processes = [start_prepare_process(dataset_path), start_prepare_process(dataset_path)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        process.stdin.close()
    assert sorted(process.stdout.read() for process in processes) == ["", "......"]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert count_rebuilt_episodes(dataset_path) == 0


@pytest.mark.parametrize(
    ("corrupt_content", "rebuilt_count"),
    [
        (lambda content: content[:-1], 1),
        (lambda content: content[: len(content) // 2 + 10], 3),  # In a header
        (lambda content: content + bytes(100), 0),
        (lambda content: content[:-500] + bytes(500), 1),  # After a power failure, the tail can be zeros.
        (lambda content: b"", 6),
    ],
)
def test_cache_rebuilds_truncated_records(dataset_path, corrupt_content, rebuilt_count):
    count_rebuilt_episodes(dataset_path)
    find_cache_file(dataset_path).write_bytes(corrupt_content(find_cache_file(dataset_path).read_bytes()))
    assert [count_rebuilt_episodes(dataset_path), count_rebuilt_episodes(dataset_path)] == [rebuilt_count, 0]


def test_cache_build_rejects_insufficient_disk_space(dataset_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AcotError, match=r"needs up to .* Set data\.cache"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40_000))
        prepare_test_data(dataset_path)
    assert find_cache_file(dataset_path).stat().st_size == 0
    count_rebuilt_episodes(dataset_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert count_rebuilt_episodes(dataset_path) == 0


def test_cache_build_does_not_modify_dataset(dataset_path, cli):
    (link := dataset_path.parent / "link").symlink_to(dataset_path)
    for path in (dataset_path, *dataset_path.iterdir()):
        path.chmod(0o555)
    before = snapshot_files(dataset_path), dataset_path.stat().st_mtime_ns
    for cache_path in (dataset_path, dataset_path / "cache", link / "cache"):
        with pytest.raises(AcotError, match="inside the dataset"):
            prepare_test_data(dataset_path, cache=cache_path)
    assert (count_rebuilt_episodes(dataset_path), cli("data", "inspect", dataset_path).code) == (6, 0)
    assert (snapshot_files(dataset_path), dataset_path.stat().st_mtime_ns) == before
    dataset_path.chmod(0o755)


@pytest.mark.parametrize("size", [(64, 64), (48, 100), (131, 77)])
def test_cache_matches_inference_preprocessing_at_size_64(tmp_path, size):
    training_data = prepare_test_data(
        write_acot_dataset(tmp_path, 1, frames=3, size=size), {"image_size": 64}
    )
    codec = training_data.codec
    for frame, images in enumerate(read_all_images(training_data.datasets[0], 0).swapaxes(0, 1)):
        observation = Observation(dict(zip(codec.embodiment.cameras, images, strict=True)), None, "")
        batch = training_data.load_batch(np.array([frame]))
        np.testing.assert_array_equal(batch.inputs[0][0], codec.preprocess_images(observation))


@pytest.mark.parametrize(
    "name",
    [
        "lerobot_v20_gr1_sim",
        "lerobot_v21_cr5_real",
        "lerobot_v21_images_converted",
        "lerobot_v21_images_synthetic",
        "lerobot_v30_droid_real",
        "lerobot_v30_synthetic",
        "rlds_bridge_real",
    ],
)
def test_cache_of_real_data_is_compact_and_accurate(samples, tmp_path, name):
    expected = json.loads((samples / "expected.json").read_text(encoding="utf-8"))[name]
    columns = DatasetConfig(state=expected["state_keys"], action=expected["action_keys"])
    dataset = open_dataset(samples / name, columns if "droid" in name else None)
    episode = min(validate_dataset(dataset).episodes, key=lambda summary: summary.length)
    cameras = dataset.embodiment.cameras
    originals, iter_frames = defaultdict(list), dataset.iter_frames

    def record_frames(index, camera):  # Decoding the videos again would take as long as the build.
        for frame, image in enumerate(iter_frames(index, camera)):
            if frame % 10 == 0:
                originals[frame].append(resize_with_padding(image, 224))
            yield image

    dataset.iter_frames = record_frames
    cache = build_image_cache(dataset, [episode], cameras, 224, tmp_path, ignore_progress)
    assert cache.file.stat().st_size <= 15_000 * episode.length * len(cameras)
    for frame in range(0, episode.length, 10):
        cache.episodes[0].read_images(frame, cached := np.zeros((len(cameras), 224, 224, 3), np.uint8))
        errors = cached.astype(int) - originals[frame]
        assert np.abs(errors).mean((1, 2, 3)).max() < 3
        assert np.abs(errors.mean((1, 2))).max() <= 1  # No color bias


def test_statistics_cache_key_is_stable(tmp_path):
    """The key hashes reprs, so renaming a class or a field would invalidate existing caches."""
    repairs = [DatasetProblem("warning", "outlier", "a.h5", 1)]
    rotations = Rotations(actions=(Rotation("angle", 0, 360, (0.0,), Statistics(*[(0.0,)] * 6)),))
    codec = Codec(
        ModelConfig().resolve_horizons(30),
        ARM,
        statistics={},
        tokenizer=WordTokenizer(),
        relative={},
        normalization="mean_std",
        rotations=rotations,
    )
    with closing(FrameFile(ARM, tmp_path)) as file:
        file.add(create_random_episode(frames=3)[0])
        compute_statistics(file, FrameSubset([range(3)]), ["0"], codec, repairs, tmp_path, ignore_progress)
    assert [file.stem for file in tmp_path.glob("statistics/*.json")] == ["c1e79ea3be2d4147aba69c56ce68f0f4"]


def test_load_batch_is_equal_across_lerobot_versions(samples):
    names = "lerobot_v21_cr5_real", "lerobot_v30_cr5_converted"
    old, new = (prepare_test_data(samples / name, {"image_size": 224}, exclude=[0, 2, 3]) for name in names)
    assert (old.codec, old.trained_on) == (new.codec, new.trained_on)
    for step in range(8):
        batches = (
            training_data.load_batch(training_data.mixture.sample_frames(0, range(32 * step, 32 * step + 32)))
            for training_data in (old, new)
        )
        np.testing.assert_equal(*map(tuple, batches))


def test_video_decoding_needs_no_ffmpeg_or_lerobot(samples):
    program = """
import sys
sys.modules["lerobot"] = None
from pathlib import Path
from acot.data.dataset import open_dataset
for name in ("lerobot_v21_cr5_real", "lerobot_v20_gr1_sim"):
    dataset = open_dataset(Path(sys.argv[1], name))
    print(next(dataset.iter_frames(0, dataset.embodiment.cameras[0])).shape)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, samples],
        env=os.environ | {"PATH": ""},
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == ["(480, 640, 3)", "(256, 256, 3)"], result.stderr
