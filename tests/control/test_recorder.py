import errno
import threading

import numpy as np
import pytest

from acot.config import DatasetConfig
from acot.control import recorder, write_ahead_log
from acot.control.loop import Tick
from acot.control.recorder import Recorder
from acot.control.write_ahead_log import WriteAheadLog
from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans
from acot.envs.record import lock_recording_directory
from acot.errors import AcotError
from acot.types import Observation, Plan
from tests.control.fakes import ROBOT

BLUE_IMAGE = np.full((300, 400, 3), (0, 0, 255), np.uint8)


def create_tick(frame_index):
    small_image = np.random.default_rng(frame_index).integers(0, 256, (8, 8, 3), np.uint8)
    observation = Observation(
        {"front": BLUE_IMAGE, "wrist": small_image}, np.full(7, frame_index), f"演示 {frame_index // 2}"
    )
    return Tick(
        observation,
        np.full(7, -frame_index),
        Plan(np.ones((2, 3, 7)), np.arange(3)) if frame_index % 2 else None,
        1,
    )


def assert_episode(path, frame_count):
    dataset = open_dataset(path, DatasetConfig(keep_failed=True))
    episode = dataset.read_episode(0)
    assert (list(episode.state[:, 0]), list(-episode.action[:, 0])) == (list(range(frame_count)),) * 2
    assert episode.instructions[-1] == create_tick(frame_count - 1).observation.instruction
    assert np.abs(np.array(list(dataset.source.iter_frames(0, "front")), int) - BLUE_IMAGE).max() <= 2
    assert (
        list(dataset.source.iter_frames(0, "wrist"))[-1]
        == create_tick(frame_count - 1).observation.images["wrist"]
    ).all()
    assert dataset.source.episode_metadata[0].color_order == "rgb"


def test_recorder_preserves_color_order_and_small_images(tmp_path):
    episode_recorder = Recorder(tmp_path / "a.h5", ROBOT)
    for frame_index in range(5):
        episode_recorder.add(create_tick(frame_index))
    assert [episode_recorder.save(True)] == list(tmp_path.iterdir())
    assert_episode(tmp_path / "a.h5", 5)
    assert list(read_plans(tmp_path / "a.h5")) == [0, 2]


def test_recorder_leaves_no_file_for_discarded_or_empty_episode(tmp_path):
    (episode_recorder := Recorder(tmp_path / "a.h5", ROBOT)).add(create_tick(0))
    episode_recorder.discard_episode()
    assert Recorder(tmp_path / "a.h5", ROBOT).save(None) is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("zero_count", [0, 10**5])  # After a power failure, a file can end in zeros.
def test_recovery_reads_truncated_log(tmp_path, seed, zero_count):
    with WriteAheadLog(tmp_path / "episode_00004.h5", ROBOT) as log:
        for frame_index in range(6):
            log.append(create_tick(frame_index))
    name = ["state", "action", "instruction", "camera_0", "camera_1", "plans"][seed]
    file = next(tmp_path.glob(f".*/{name}"))
    lost_byte_count = np.random.default_rng(seed).integers(1, file.stat().st_size // 6)
    file.write_bytes(file.read_bytes()[:-lost_byte_count] + bytes(zero_count))
    with pytest.warns(match="recovered"), lock_recording_directory(tmp_path) as next_index:
        assert next_index == 5
    assert_episode(tmp_path / "episode_00004.h5", 6 if name == "plans" else 5)
    assert {path.name for path in tmp_path.iterdir()} <= {"episode_00004.h5", ".lock"}


def test_recorder_bounds_backlog_without_blocking(tmp_path, monkeypatch):
    is_unblocked, append = threading.Event(), WriteAheadLog.append
    monkeypatch.setattr(
        WriteAheadLog, "append", lambda *arguments: is_unblocked.wait() and append(*arguments)
    )
    monkeypatch.setattr(recorder, "MAX_BACKLOG_BYTES", 5 * BLUE_IMAGE.nbytes)
    episode_recorder = Recorder(tmp_path / "a.h5", ROBOT)
    with pytest.raises(AcotError, match="faster than they can be written"):
        for frame_index in range(8):
            episode_recorder.add(create_tick(frame_index))
    is_unblocked.set()
    assert_episode(episode_recorder.save(None), episode_recorder.frame_count)


def test_recorder_keeps_log_when_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    (episode_recorder := Recorder(tmp_path / "episode_00000.h5", ROBOT)).add(create_tick(0))
    with monkeypatch.context() as patch, pytest.raises(AcotError, match=r"No space left.*next recording"):
        patch.setattr(write_ahead_log, "write_episode", raise_disk_full)
        episode_recorder.save(True)
    with pytest.warns(match="recovered 1 frames"), lock_recording_directory(tmp_path):
        assert_episode(tmp_path / "episode_00000.h5", 1)
    assert open_dataset(tmp_path).episode_metadata[0].success is True
