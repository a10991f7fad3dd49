"""Builders of small datasets with deterministic content."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from acot.config import Config
from acot.data.episode_file import write_episode
from acot.data.prepare import prepare_training_data
from acot.data.validation import raise_on_errors, validate_dataset
from acot.data.video import write_video
from acot.types import Dimension, Embodiment, Episode, ignore_progress
from acot.utils import process_pool

ARM = Embodiment(
    robot="arm",
    state_names=("shoulder", "elbow", "opening"),
    actions=(Dimension("elbow", "rad", "position", 1), Dimension("gripper", "m", "gripper")),
    cameras=("wrist", "top"),
    fps=30.0,
)
CAMERA = "observation.images.top"
LENGTHS = (5, 9, 4)
TASKS = ("pick the cube", "拿起球")
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n"


def read_episodes(dataset):
    """Return the episodes whose values are valid, and the dataset's problems."""
    episodes = []
    return episodes, validate_dataset(dataset, on_episode=episodes.append).problems


def read_valid_episodes(dataset):
    episodes, problems = read_episodes(dataset)
    raise_on_errors(dataset, problems)
    return episodes, problems


def create_random_episode(embodiment=ARM, frames=6, seed=0, size=(8, 12)):
    """Return an episode and its images by camera."""
    rng = np.random.default_rng(seed)
    state = rng.normal(size=(frames, embodiment.state_dim)).astype(np.float32)
    action = rng.normal(size=(frames, embodiment.action_dim)).astype(np.float32)
    images = {name: rng.integers(256, size=(frames, *size, 3), dtype=np.uint8) for name in embodiment.cameras}
    return Episode("episode", state, action, [TASKS[0]] * frames), images


def write_acot_episode(path, embodiment=ARM, frames=6, seed=0, **options):
    write_episode(path, embodiment, *create_random_episode(embodiment, frames, seed), **options)
    return path


def write_aloha(path, frames=4):
    """Write a file as ALOHA's recorder does, without acot's attributes."""
    episode, images = create_random_episode(frames=frames)
    with h5py.File(path, "w") as root:
        root.attrs["sim"] = False
        root["action"] = episode.action.astype(np.float64)
        root["observations/qpos"] = episode.state
        root["observations/qvel"] = episode.state
        root["observations/images/cam_high"] = images["top"]
    return path


def replace_dataset(path, name, **options):
    with h5py.File(path, "r+") as root:
        del root[name]
        if options:
            root.create_dataset(name, **options)


def set_attributes(path, **values):
    with h5py.File(path, "r+") as root:
        root.attrs.update(values)


def create_lerobot_values(episode, frames):
    """Return the state [T, 3] and the action [T, 2] that `write_lerobot` writes for an episode."""
    values = np.random.default_rng(episode).normal(size=(frames, 5)).astype(np.float32)
    return values[:, :3], values[:, 3:]


def create_image(episode, frame):
    """Return a uniform color that identifies the episode and the frame, even after lossy compression."""
    return np.full((32, 48, 3), (20 + 20 * (episode % 11), 20 + 20 * (frame % 11), 200), np.uint8)


def encode_png(array):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, "PNG")
    return buffer.getvalue()


def write_lerobot(root, version, lengths=LENGTHS, storage="video", fps=30):
    """Write a dataset with one camera. In v3.0, all episodes share one table and one video."""
    has_shared_files = version == "v3.0"
    file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    chunk, stem = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
    info = {
        "codebase_version": version,
        "robot_type": "arm",
        "fps": fps,
        "chunks_size": 2,
        "total_episodes": len(lengths),
        "total_frames": sum(lengths),
        "data_path": f"data/{file}.parquet" if has_shared_files else f"data/{chunk}/{stem}.parquet",
        "video_path": f"videos/{{video_key}}/{file}.mp4"
        if has_shared_files
        else f"videos/{chunk}/{{video_key}}/{stem}.mp4",
        "features": {
            "observation.state": {"dtype": "float32", "shape": [3], "names": {"motors": ARM.state_names}},
            "action": {"dtype": "float32", "shape": [2], "names": ARM.action_names},
            CAMERA: {"dtype": storage, "shape": [3, 32, 48], "names": None},
            "timestamp": {"dtype": "float32", "shape": [1], "names": None},
        },
    }
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps(info))
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    episode_records = [
        {"episode_index": episode_id, "tasks": ["valid"], "length": length}
        for episode_id, length in enumerate(lengths)
    ]
    if has_shared_files:
        for entry, stop in zip(episode_records, np.cumsum(lengths), strict=True):
            entry["data/chunk_index"] = entry["data/file_index"] = 0
            entry[f"videos/{CAMERA}/from_timestamp"] = (stop - entry["length"]) / fps
            entry[f"videos/{CAMERA}/to_timestamp"] = stop / fps
        _write_rows(root / "meta/tasks.parquet", tasks)
        _write_rows(root / "meta/episodes/chunk-000/file-000.parquet", episode_records)
    else:
        for name, records in (("tasks", tasks), ("episodes", episode_records)):
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    episodes = list(enumerate(lengths))
    for group in [episodes] if has_shared_files else [[episode] for episode in episodes]:
        first_id = group[0][0]
        placeholders = {
            "chunk_index": 0,
            "file_index": 0,
            "episode_chunk": first_id // 2,
            "episode_index": first_id,
        }
        rows = [row for episode_id, frames in group for row in _iter_rows(episode_id, frames, storage, fps)]
        _write_rows(root / info["data_path"].format(**placeholders), rows)
        if storage == "video":
            images = (create_image(row["episode_index"], row["frame_index"]) for row in rows)
            write_video(root / info["video_path"].format(video_key=CAMERA, **placeholders), images, fps)
    return root


def _iter_rows(episode_id, frames, storage, fps):
    for frame, (state, action) in enumerate(zip(*create_lerobot_values(episode_id, frames), strict=True)):
        yield {
            "observation.state": state.tolist(),
            "action": action.tolist(),
            "timestamp": frame / fps,
            "frame_index": frame,
            "episode_index": episode_id,
            "task_index": episode_id % len(TASKS),
            **(
                {CAMERA: {"bytes": encode_png(create_image(episode_id, frame)), "path": "a.png"}}
                if storage == "image"
                else {}
            ),
        }


def _write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=7)  # Groups end inside episodes.


def edit_rows(file, change):
    """Rewrite a parquet file after `change` has modified its list of rows in place."""
    rows = pq.read_table(file).to_pylist()
    change(rows)
    _write_rows(file, rows)


def edit_info(root, features=None, **values):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= features or {}
    (root / "meta/info.json").write_text(json.dumps(info | values))


def list_data_files(root):
    return sorted(root.glob("data/*/*.parquet"))


def list_video_files(root):
    return sorted(root.rglob("*.mp4"))


def create_smooth_episode(embodiment=ARM, frames=40, seed=0, size=(8, 12)):
    """Like `create_random_episode`, but with smooth trajectories, which cause no validation warning."""
    episode, images = create_random_episode(embodiment, frames, seed, size)
    rng = np.random.default_rng(seed)
    for values in (episode.state, episode.action):
        speeds, phases = rng.uniform((0.05, 0), (0.15, 6), (values.shape[1], 2)).T
        values[:] = np.sin(np.arange(frames)[:, None] * speeds + phases)
    return episode, images


def write_acot_dataset(directory, count=4, embodiment=ARM, first_seed=0, change=None, failed=(), **options):
    """Write `count` smooth episodes. `change(episode_id, episode, images)` modifies each in place."""
    for episode_id in range(count):
        episode, images = create_smooth_episode(embodiment, seed=first_seed + episode_id, **options)
        if change:
            change(episode_id, episode, images)
        file = directory / f"episode_{episode_id:05d}.h5"
        write_episode(file, embodiment, episode, images, success=episode_id not in failed)
    return directory


def read_all_images(dataset, index):
    """Return uint8 [cameras, T, height, width, 3]."""
    return np.array([list(dataset.iter_frames(index, camera)) for camera in dataset.embodiment.cameras])


def use_workers(monkeypatch):
    """Make even the smallest job run in two worker processes."""
    monkeypatch.setattr(process_pool, "MIN_SERIAL_SECONDS", 0)
    monkeypatch.setattr(process_pool, "MIN_SECONDS_PER_WORKER", 1e-12)
    monkeypatch.setattr(process_pool, "count_available_cpus", lambda: 2)


def prepare_test_data(path=None, model=None, progress=ignore_progress, **data):
    """Prepare the training data for the [data] settings `data`. `model` can override the 16 px images."""
    return prepare_training_data(
        Config(data={"path": path} | data, model={"image_size": 16} | (model or {})), progress
    )
