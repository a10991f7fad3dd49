"""The data settings that supply missing metadata, and dataset mixes."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from acot.config import DatasetConfig, load_config
from acot.data.dataset import open_dataset
from acot.data.prepare import prepare_training_data
from acot.errors import AcotError
from acot.types import Dimension
from tests.data.builders import (
    ARM,
    TASKS,
    create_random_episode,
    create_smooth_episode,
    encode_png,
    prepare_test_data,
    read_all_images,
    replace_dataset,
    write_acot_dataset,
    write_aloha,
)

EPISODE, IMAGES = create_smooth_episode(frames=5)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Episode 0 is EPISODE, and episode 2 failed."""
    return write_acot_dataset(tmp_path_factory.mktemp("数据 set"), failed=[2], frames=5)


def open_with_settings(path, **settings):
    return open_dataset(path, DatasetConfig(**settings))


def get_first_instructions(dataset):
    return [dataset.read_episode(index).instructions[0] for index in range(len(dataset))]


def test_settings_override_robot_and_fps(directory):
    assert open_with_settings(directory, robot="piper", fps=12.5).embodiment == replace(
        ARM, robot="piper", fps=12.5
    )


@pytest.mark.parametrize(
    ("cameras", "stored"),
    [(["top", "wrist"], ["top", "wrist"]), ({"wrist": "top", "eye": "wrist"}, ["top", "wrist"])],
)
def test_cameras_setting_selects_orders_and_renames(directory, cameras, stored):
    dataset = open_with_settings(directory, cameras=cameras)
    assert dataset.embodiment.cameras == tuple(cameras)
    np.testing.assert_array_equal(read_all_images(dataset, 0), [IMAGES[name] for name in stored])


@pytest.mark.parametrize("degrees", [90, 180, 270, -90])
def test_rotate_setting_is_counterclockwise(directory, degrees):
    dataset = open_with_settings(directory, cameras={"eye": "top", "wrist": "wrist"}, rotate={"eye": degrees})
    corner = {90: (0, -1), 180: (-1, -1)}.get(degrees, (-1, 0))  # Becomes the top left corner
    rotated = next(dataset.iter_frames(0, "eye"))
    assert rotated.shape[:2] == ((8, 12) if degrees == 180 else (12, 8))
    np.testing.assert_array_equal(rotated[0, 0], IMAGES["top"][0][corner])
    np.testing.assert_array_equal(next(dataset.iter_frames(0, "wrist")), IMAGES["wrist"][0])


def test_compressed_images_require_color_order(tmp_path):
    file, stored = write_aloha(tmp_path / "a.hdf5"), create_random_episode(frames=4)[1]["top"]
    replace_dataset(
        file, "observations/images/cam_high", data=np.array([encode_png(image) for image in stored])
    )
    with pytest.raises(AcotError, match='color_order = "bgr"'):
        prepare_test_data(file, instruction="wave")
    for order, expected in (
        ("rgb", stored),
        ("BGR", stored[..., ::-1]),
        ({"cam_high": "bgr"}, stored[..., ::-1]),
    ):
        dataset = open_with_settings(file, color_order=order)
        assert dataset.problems == []
        np.testing.assert_array_equal(read_all_images(dataset, 0)[0], expected)


def test_explicit_color_order_overrides_setting(directory):
    dataset = open_with_settings(directory, color_order="bgr", keep_failed=True)
    np.testing.assert_array_equal(read_all_images(dataset, 0)[0], IMAGES["wrist"])
    assert "color_order is not applied" in dataset.problems[0].message


def test_columns_are_concatenated_in_order(tmp_path):
    file, (episode, _) = write_aloha(tmp_path / "a.hdf5"), create_random_episode(frames=4)
    with h5py.File(file, "r+") as root:
        root["base_action"] = np.ones((4, 2))
    joined = open_with_settings(
        file, state=["observations/qvel", "/action"], action=["base_action", "action"]
    ).read_episode(0)
    np.testing.assert_array_equal(joined.state, np.c_[episode.state, episode.action])
    np.testing.assert_array_equal(joined.action, np.c_[np.ones((4, 2)), episode.action])


def test_dimension_selection_preserves_state_indices(directory):
    dataset = open_with_settings(directory, state_dims=["1-2", "shoulder"], action_dims=[1, "elbow"])
    assert dataset.embodiment.state_names == ("elbow", "opening", "shoulder")
    assert dataset.embodiment.actions == (ARM.actions[1], Dimension("elbow", "rad", "position", 0))
    np.testing.assert_array_equal(dataset.read_episode(0).state, EPISODE.state[:, [1, 2, 0]])
    np.testing.assert_array_equal(dataset.read_episode(0).action, EPISODE.action[:, ::-1])
    assert prepare_test_data(directory, state_dims=[0, 2]).codec.relative == {}


def test_dimension_names_determine_state_indices_and_grippers(tmp_path):
    file = write_aloha(tmp_path / "a.hdf5")
    names = {"state_names": ["a", "b", "c"], "action_names": ["c", "gripper"]}
    embodiment = open_with_settings(file, **names).embodiment
    assert embodiment.actions == (Dimension("c", state_index=2), Dimension("gripper", kind="gripper"))
    assert prepare_test_data(file, instruction="wave", **names).codec.relative == {}
    assert prepare_test_data(file, instruction="wave", relative=["c"], **names).codec.relative == {0: 2}


@pytest.mark.parametrize("key", [1, "1", "001", "1.0", "\uff11", "episode_00001", "EPISODE_00001.H5"])
def test_exclude_accepts_id_or_name(directory, key):
    dataset = open_with_settings(directory, exclude=[key])
    assert (dataset.source_indices, dataset.excluded_names) == ([0, 3], ["episode_00001.h5"])


def test_failed_episodes_are_skipped_and_counted(directory, cli):
    result = cli("data", "inspect", directory, "--json").json()
    assert (result["episodes"], result["failed"], result["frames"]) == (3, 1, 15)
    data = prepare_test_data(directory, held_out=0)
    assert len(data.training) == 15
    assert "skipped 1 marked as failed: episode_00002.h5" in data.warnings[0]
    assert len(prepare_test_data(directory, held_out=0, keep_failed=True).training) == 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cameras": ["tpo"]}, "no camera 'tpo'. Did you mean 'top'"),
        ({"rotate": {"side": 90}}, "data.rotate: there is no camera 'side'"),
        ({"color_order": {"side": "bgr"}}, "data.color_order: there is no camera 'side'"),
        ({"state": ["qpos"]}, "data.state: 'qpos' is not a numeric column"),
        ({"state_dims": ["0-3"]}, "'0-3' is not within 0-2"),
        ({"action_dims": [0, "elbow"]}, "'elbow' is listed twice"),
        ({"state_names": ["a", "a", "b"]}, "must have 3 unique names"),
        ({"relative": ["gripper"]}, "no state dimension measures 'gripper'"),
        ({"exclude": [7]}, "has no episode 7"),
        ({"exclude": [0, 1, 3]}, "every episode is skipped: 1 failed and 3 excluded"),
        ({"instructions": {"0": "a", "episode_00000": "b"}}, "already has another instruction"),
        ({"instruction": "?"}, "No training episode has an instruction"),
    ],
)
def test_prepare_rejects_invalid_setting(directory, settings, message):
    with pytest.raises(AcotError, match=message):
        prepare_test_data(directory, **settings)


def test_exclude_rejects_ambiguous_id(tmp_path):
    for task in "ab":
        write_acot_dataset(tmp_path / task, 2, frames=3)
    with pytest.raises(AcotError, match="is ambiguous"):
        open_with_settings(tmp_path, exclude=[1])
    assert open_with_settings(tmp_path, exclude=["b\\episode_00001.h5"]).source_indices == [0, 1, 2]


def test_episode_instruction_overrides_global_instruction(directory):
    dataset = open_with_settings(directory, instructions={"1": "bow"})
    assert get_first_instructions(dataset) == [TASKS[0], "bow", TASKS[0]]
    dataset = open_with_settings(directory, instructions={"1": "bow"}, instruction="wave")
    assert get_first_instructions(dataset) == ["wave", "bow", "wave"]


@pytest.mark.parametrize(
    "content",
    [
        'episode,instruction\n0,"lift, then ""wave"""\n3,拿起球',
        '\ufeffEpisode,Instruction,,\r\n0,"lift, then ""wave""",,\r\n1,,,\r\n,,,\r\n3,拿起球,,\r\n',
        '\ufeffepisode;instruction\r\n0;"lift, then ""wave"""\r\n3;拿起球\r\n',
        'sep=;\r\nnote;instruction;episode\r\n"a\nb";"lift, then ""wave""";episode_00000.h5\r\n;拿起球;3\r\n',
        'episode\tinstruction\r0\tlift, then "wave"\r3\t拿起球\r',
    ],
)
def test_instructions_csv_accepts_spreadsheet_dialects(directory, tmp_path, content):
    (tmp_path / "指令 1.csv").write_bytes(content.encode())
    (tmp_path / "c.toml").write_bytes("\ufeff[data]\r\ninstructions = '指令 1.csv'\r\n".encode())
    dataset = open_dataset(directory, load_config(tmp_path / "c.toml").data)
    assert get_first_instructions(dataset) == ['lift, then "wave"', TASKS[0], "拿起球"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must name the columns"),
        (b"0,wave", "must name the columns"),
        (b"episode,instruction\n0,lift, then wave", "line 2: too many cells"),
        (b"episode,instruction\n0;wave", "line 2: too few cells"),
        (b'episode,instruction\n0,"wave\n1,bow', "unclosed quote"),
        (b"sep=,\nepisode,instruction\n\n9,wave", 'line 4: .* has no episode "9"'),
        ("episode,instruction\n0,拿起球".encode("gbk"), "Save it as UTF-8"),
    ],
)
def test_instructions_csv_reports_syntax_errors(directory, tmp_path, content, message):
    (tmp_path / "i.csv").write_bytes(content)
    with pytest.raises(AcotError, match=rf"i\.csv.*{message}"):
        open_with_settings(directory, instructions=tmp_path / "i.csv")


@pytest.mark.parametrize(("weights", "fraction"), [(("", ""), 0.25), (("weight = 3", "weight = 1"), 0.75)])
def test_mix_samples_by_weight_with_per_dataset_settings(tmp_path, weights, fraction):
    write_acot_dataset(tmp_path / "a", 1, frames=5, size=(16, 16))
    write_acot_dataset(tmp_path / "b", 4, replace(ARM, cameras=("eye", "wrist")), 1, frames=5, size=(16, 16))
    (tmp_path / "c.toml").write_text(
        f"""
        model.image_size = 16
        [data]
        held_out = 0
        instruction = "wave"
        [[data.mix]]
        path = "a"
        {weights[0]}
        [[data.mix]]
        path = "b"
        instruction = "bow"
        cameras = {{ top = "eye", wrist = "wrist" }}
        exclude = [3]
        {weights[1]}
        """
    )
    data = prepare_training_data(load_config(tmp_path / "c.toml"))
    assert (data.mixture.sample_frames(0, range(400)) < 5).mean() == fraction
    images, _, tokens, *_ = data.load_batch(np.array([0, 5])).inputs
    assert tokens[:, 0].tolist() == data.codec.tokenizer.encode("wave bow")
    eye, wrist = read_all_images(open_with_settings(tmp_path / "b"), 0)[:, 0]
    np.testing.assert_array_equal(
        images, [read_all_images(open_with_settings(tmp_path / "a"), 0)[:, 0], [wrist, eye]]
    )


def convert_state_to_degrees(episode_index, episode, images):
    episode.state[:] *= 57.3


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"embodiment": replace(ARM, state_names=ARM.state_names[::-1])}, r"the state is \[opening"),
        ({"embodiment": replace(ARM, cameras=("top", "side"))}, "also has the camera 'side'"),
        ({"change": convert_state_to_degrees}, "its state seems to be in other units"),
    ],
)
def test_mix_rejects_different_embodiment(directory, tmp_path, overrides, cause):
    with pytest.raises(AcotError, match=f"cannot be mixed with .*{cause}"):
        prepare_test_data(mix=[{"path": directory}, {"path": write_acot_dataset(tmp_path, 2, **overrides)}])
