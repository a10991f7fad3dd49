"""Builders of datasets in third-party formats.

In each, the first value of a state and of the action that follows it is `compute_marker(episode, frame)`,
and that frame's image, upright and in RGB, is `create_scene_image(episode, frame)`.
"""

import io
import json
import struct

import h5py
import numpy as np
from PIL import Image

from acot.config import DataConfig
from acot.data.dataset import open_dataset
from acot.data.validation import validate_dataset
from acot.data.video import write_video
from tests.data.builders import create_image

FRAME_COUNT = 6
TASK = "拿起 the cup"


def compute_marker(episode, frame):
    return 1 + episode / 10 + frame / 100


def create_values(episode, width, frames=FRAME_COUNT):
    values = 1 + np.random.default_rng([episode, width]).random((frames, width)) / 10
    values[:, 0] = compute_marker(episode, np.arange(frames))
    return values


def create_scene_image(episode, frame):
    """A white corner at the top left distinguishes a rotation from a flip."""
    image = create_image(episode, frame)
    image[:16, :16] = 255
    return image


def create_video(episode, frames=FRAME_COUNT):
    return np.array([create_scene_image(episode, frame) for frame in range(frames)])


def assert_images_close(images, expected):
    """The tolerance allows lossy compression, but not an adjacent frame, which differs by 20."""
    images = np.array(list(images), float)
    assert images.shape == np.shape(expected)
    assert np.abs(images - expected).mean(axis=(1, 2)).max() < 6


def encode_jpegs(images, **options):
    buffers = [io.BytesIO() for _ in images]
    for buffer, image in zip(buffers, images, strict=True):
        Image.fromarray(np.ascontiguousarray(image)).save(buffer, "JPEG", quality=95, **options)
    return [buffer.getvalue() for buffer in buffers]


def write_hdf5(file, datasets, attributes=None, mode="w"):
    """`attributes` maps a group's path to its attributes."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(file, mode) as root:
        for name, data in datasets.items():
            root.pop(name, None)
            if data is not None:
                root[name] = data
        for group, values in (attributes or {}).items():
            root[group].attrs.update(values)
    return file


def edit_hdf5(file, datasets, attributes=None):
    """A value of None deletes the dataset."""
    return write_hdf5(file, datasets, attributes, "r+")


def write_json(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")


def write_cobot(root, storage="padded", episodes=(0, 1), base_speed=0.0):
    """Encoded images are BGR, as if RGB had been passed to OpenCV's encoder."""
    for episode in episodes:
        datasets = {
            name: create_values(episode, 14) for name in ("action", "observations/qpos", "observations/qvel")
        }
        datasets["base_action"] = np.full((FRAME_COUNT, 2), base_speed)
        datasets["observations/images_depth/cam_high"] = np.zeros((FRAME_COUNT, 32, 48), np.uint16)
        lengths = []
        for camera, images in (
            ("cam_right_wrist", create_video(episode) // 2),
            ("cam_high", create_video(episode)),
        ):
            encoded = encode_jpegs(images[..., ::-1])
            lengths.append(list(map(len, encoded)))
            datasets[f"observations/images/{camera}"] = {
                "arrays": images,
                "strings": np.array(encoded),
                "padded": np.array(encoded, "S2000").view(np.uint8).reshape(FRAME_COUNT, -1),
                "ragged": np.array(
                    [np.frombuffer(jpeg, np.uint8) for jpeg in [*encoded, b""]], h5py.vlen_dtype("u1")
                )[:-1],
            }[storage]
        if storage == "padded":
            datasets["compress_len"] = np.array(lengths, np.float32)
        write_hdf5(root / f"episode_{episode}.hdf5", datasets, {"/": {"sim": False}})
    return root


def write_robotwin(root, episodes=(0, 1), joints=6):
    """The action at a frame is the next frame's state."""
    for episode in episodes:
        vector = create_values(episode, 2 * joints + 2, FRAME_COUNT + 1)
        left, right = np.hsplit(vector, 2)
        datasets = {"joint_action/vector": vector, "pointcloud": np.zeros((FRAME_COUNT + 1, 0))}
        for arm_name, arm in (("left", left), ("right", right)):
            datasets |= {
                f"joint_action/{arm_name}_arm": arm[:, :-1],
                f"joint_action/{arm_name}_gripper": arm[:, -1],
            }
            datasets[f"endpose/{arm_name}_endpose"] = create_values(episode, 7, FRAME_COUNT + 1)
        for camera in ("head_camera", "left_camera"):
            datasets[f"observation/{camera}/rgb"] = np.array(
                encode_jpegs(create_video(episode, FRAME_COUNT + 1)[..., ::-1])
            )
            datasets[f"observation/{camera}/intrinsic_cv"] = np.zeros((FRAME_COUNT + 1, 3, 3))
        write_hdf5(root / f"data/episode{episode}.hdf5", datasets)
        write_json(root / f"instructions/episode{episode}.json", {"unseen": ["no"], "seen": [TASK, "no"]})
    return root


def write_newer_robotwin(root, episodes=(0, 1), has_rgb_marker=False):
    for episode in episodes:
        vector, images = create_values(episode, 14, FRAME_COUNT + 1), create_video(episode)
        datasets = {
            "data_format_version": "v1.0",
            "instructions": json.dumps([TASK, "no"], ensure_ascii=False),
            "additional_info/frequency": np.int32(15),
            "vision/cam_head/colors": np.array(
                encode_jpegs(images, comment="XPL-RGB1")
                if has_rgb_marker
                else encode_jpegs(images[..., ::-1])
            ),
            "vision/cam_head/shape": np.array(images.shape[1:]),
        }
        names = ("left_arm", "left_ee", "right_arm", "right_ee")
        for name, values in zip(names, np.hsplit(vector, [6, 7, 13]), strict=True):
            datasets |= {f"state/{name}_joint_states": values[:-1], f"action/{name}_joint_states": values[1:]}
        write_hdf5(root / f"data/episode_{episode:07d}.hdf5", datasets)
    return root


def write_libero(root, episodes=(0, 1), original=True, name="KITCHEN_SCENE10_open_the_drawer_demo.hdf5"):
    """An original file's first action precedes its first observation."""
    datasets, row_count = {}, FRAME_COUNT + original
    for episode in episodes:
        joints = create_values(episode, 7, row_count + 1)  # Before each action, and after the last
        actions = create_values(episode, 7)
        demo = {
            "actions": np.vstack([np.ones(7), actions]) if original else actions,
            "states": np.column_stack([np.arange(row_count), joints[:-1], np.zeros((row_count, 9))]),
            "dones": np.zeros(row_count, np.uint8),
            "obs/joint_states": joints[1:] if original else joints[:-1],
            "obs/ee_states": create_values(episode, 6, row_count),
            "obs/gripper_states": create_values(episode, 2, row_count),
            "obs/agentview_rgb": create_video(episode, row_count)[:, ::-1, ::-1],
            "obs/eye_in_hand_rgb": create_video(episode, row_count)[:, ::-1, ::-1],
        }
        datasets |= {f"data/demo_{episode}/{key}": value for key, value in demo.items()}
    attributes = {
        "problem_info": json.dumps({"language_instruction": f'"{TASK}"'}),
        "env_args": json.dumps(
            {"env_kwargs": {"control_freq": 20, "controller_configs": {"type": "OSC_POSE"}}}
        ),
        "macros_image_convention": "opengl",
        "total": row_count * len(episodes),
    }
    return write_hdf5(root / name, datasets, {"data": attributes} if original else {})


def write_robomimic(root, episodes=(0, 1)):
    datasets = {"mask/valid": np.array([b"demo_1"])}
    for episode in episodes:
        demo = {
            "actions": create_values(episode, 7),
            "states": create_values(episode, 32),
            "obs/agentview_image": create_video(episode),
        }
        for name, width in (("eef_pos", 3), ("eef_quat", 4), ("gripper_qpos", 2), ("joint_pos", 7)):
            demo[f"obs/robot0_{name}"] = demo[f"next_obs/robot0_{name}"] = create_values(episode, width)
        demo["next_obs/agentview_image"] = create_video(episode + 1)
        datasets |= {f"data/demo_{episode}/{key}": value for key, value in demo.items()}
    settings = {"control_freq": 20, "controller_configs": {"type": "OSC_POSE", "control_delta": True}}
    attributes = {"env_args": json.dumps({"env_name": "Lift", "env_kwargs": settings})}
    return write_hdf5(root / "image.hdf5", datasets, {"data": attributes})


def get_vlabench_group(episode):
    return f"data/2025-01-02 03:04:{episode:02d}"


def write_vlabench(root, episodes=(0, 1), file=None):
    """Camera 2 shows the scene, and the others are darker."""
    for episode in episodes:
        state, trajectory = create_values(episode, 8), create_values(episode, 8)
        group = get_vlabench_group(episode)
        state[:, :3] += (0, -0.4, 0.78)
        trajectory[:, 6:] = np.resize([0.04, 0.0], FRAME_COUNT)[:, None]
        datasets = {
            f"{group}/trajectory": trajectory.astype(np.float32),
            f"{group}/instruction": np.array([TASK.encode()]),
            f"{group}/observation/ee_state": state.astype(np.float32),
            f"{group}/observation/q_state": create_values(episode, 7)[..., None],
            f"{group}/meta_info/episode_config": np.array(json.dumps({"task": {}}).encode()),
        }
        path = write_hdf5(root / (file or f"select_fruit/data_{episode}.hdf5"), datasets, mode="a")
        with h5py.File(path, "r+") as handle:
            images = np.stack([create_video(episode) // divisor for divisor in (4, 3, 1, 2)], axis=1)
            handle.create_dataset(f"{group}/observation/rgb", data=images, compression="gzip")
    return root


def get_agibot_motion_path(root, episode, task=327):
    return root / f"proprio_stats/{task}/{episode}/proprio_stats.h5"


def write_agibot(root, episodes=(0, 1), task=327, effector_width=2, cameras=("head", "hand_left")):
    """Frames 1 and 2 are one segment, and 3 and 4 another."""
    entries = []
    for episode in episodes:
        datasets = {
            "timestamp": np.arange(FRAME_COUNT) * 33_333_333,
            "action/robot/velocity": create_values(episode, 2),
        }
        for component, width in (("joint", 14), ("effector", effector_width), ("head", 2), ("waist", 2)):
            state, action = create_values(episode, width), create_values(episode, width)
            action[:, 1:] += 0.01
            datasets |= {f"state/{component}/position": state, f"action/{component}/position": action}
            datasets[f"action/{component}/index"] = np.arange(FRAME_COUNT)
        datasets |= {
            "state/end/position": create_values(episode, 6).reshape(-1, 2, 3),
            "state/joint/effort": np.zeros(0),
        }
        write_hdf5(get_agibot_motion_path(root, episode, task), datasets)
        for camera in cameras:
            write_video(
                root / f"observations/{task}/{episode}/videos/{camera}_color.mp4", create_video(episode), 30
            )
        segments = [
            {
                "start_frame": start,
                "end_frame": start + 2,
                "action_text": f"{skill} {episode}",
                "skill": skill,
            }
            for start, skill in ((1, "Pick"), (3, "Place"))
        ]
        entry = {"episode_id": episode, "task_name": TASK, "init_scene_text": "A table."}
        entries.insert(0, entry | {"label_info": {"action_config": segments}})
    write_json(root / f"task_info/task_{task}.json", entries)
    return root


def create_tensor_feature(*shape, dtype="float32", encoding="none", kind="tensor"):
    return {kind: {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def _build_features_dict(features):
    members = {}
    for key, feature in features.items():
        group, _, subkey = key.partition("/")
        members[group] = (
            _build_features_dict(
                {k.partition("/")[2]: v for k, v in features.items() if k.startswith(f"{group}/")}
            )
            if subkey
            else feature
        )
    return {"featuresDict": {"features": members}}


def _encode_field(field_number, content):
    """Encode a length-delimited protobuf field."""
    return bytes([field_number << 3 | 2]) + _encode_varint(len(content)) + content


def _encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _encode_example(values):
    """Serialize a tf.Example from lists of bytes and arrays of floats or non-negative integers."""
    entries = b""
    for key, value in values.items():
        if isinstance(value, list):
            feature = _encode_field(1, b"".join(_encode_field(1, item) for item in value))
        elif value.dtype.kind == "f":
            feature = _encode_field(2, _encode_field(1, value.astype("<f4").tobytes()))
        else:
            feature = _encode_field(
                3, _encode_field(1, b"".join(map(_encode_varint, value.ravel().tolist())))
            )
        entries += _encode_field(1, _encode_field(1, key.encode()) + _encode_field(2, feature))
    return _encode_field(1, entries)


def append_checksum(content):
    from tfrecord import TFRecordWriter

    return content + TFRecordWriter.masked_crc(content)


def write_rlds(root, shards=((0,), (1,)), change=lambda episode: {}, features=None, splits=("train",)):
    """`change(episode)` overrides the step values, and `features` their schema. None removes a key."""
    directory = root / "cups/1.0.0"
    step_features = {
        "action": create_tensor_feature(7),
        "is_first": create_tensor_feature(dtype="bool"),
        "language_instruction": {"text": {}},
        "observation/state": create_tensor_feature(8, dtype="float64"),
        "observation/image": create_tensor_feature(32, 48, 3, dtype="uint8", kind="image"),
    } | (features or {})
    steps = _build_features_dict({key: feature for key, feature in step_features.items() if feature})
    write_json(
        directory / "features.json",
        _build_features_dict({"steps": {"sequence": {"feature": steps, "length": "-1"}}}),
    )
    split_infos = [{"name": name, "shardLengths": [str(len(shard)) for shard in shards]} for name in splits]
    write_json(
        directory / "dataset_info.json", {"name": "cups", "fileFormat": "tfrecord", "splits": split_infos}
    )
    for index, shard in enumerate(shards):
        records = b""
        for episode in shard:
            values = {
                "action": create_values(episode, 7),
                "is_first": np.eye(FRAME_COUNT, dtype=int)[0],
                "language_instruction": [TASK.encode()] * FRAME_COUNT,
                "observation/state": create_values(episode, 8),
                "observation/image": encode_jpegs(create_video(episode)),
            } | change(episode)
            content = _encode_example(
                {f"steps/{key}": value for key, value in values.items() if value is not None}
            )
            records += append_checksum(struct.pack("<Q", len(content))) + append_checksum(content)
        for name in splits:
            (directory / f"cups-{name}.tfrecord-{index:05d}-of-{len(shards):05d}").write_bytes(records)
    return root


def open_with_config(path, **settings):
    return open_dataset(path, DataConfig(**settings))


def format_problems(dataset):
    return "\n".join(map(str, dataset.problems))


def collect_episode_errors(dataset):
    """Return the error message of each invalid episode by its name."""
    return {
        problem.episode: problem.message
        for problem in validate_dataset(dataset).problems
        if problem.severity == "error"
    }


def get_action_kinds(dataset):
    return [action.kind for action in dataset.embodiment.actions]
