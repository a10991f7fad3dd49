import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from acot.data.dataset import open_dataset
from acot.data.episode_file import write_episode
from acot.data.motion_validation import MotionValidator
from acot.errors import AcotError
from acot.types import Dimension, Embodiment, Episode
from acot_cli.inspect import inspect
from tests.conftest import snapshot_files
from tests.data.builders import (
    ARM,
    CAMERA,
    TASKS,
    create_random_episode,
    edit_rows,
    encode_png,
    list_data_files,
    prepare_test_data,
    read_episodes,
    read_valid_episodes,
    replace_dataset,
    set_attributes,
    write_acot_dataset,
    write_acot_episode,
    write_aloha,
    write_lerobot,
)


def get_problem_messages(directory):
    return [f"{problem.severity}: {problem}" for problem in read_episodes(open_dataset(directory))[1]]


def run_inspect(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_validation_locates_non_finite_values(tmp_path):
    episode, images = create_random_episode()
    episode.state[3:, 1], episode.action[4, 1] = np.nan, -np.inf
    write_episode(tmp_path / "a.h5", ARM, episode, images)
    state, action = get_problem_messages(tmp_path)
    assert state.startswith("error: a.h5: state 'elbow' is NaN at frame 3 (3 values")
    assert action.startswith("error: a.h5: action 'gripper' is infinite at frame 4.")


def test_validation_reports_constant_dimensions(tmp_path):
    episode, images = create_random_episode(frames=200)
    episode.action[:, 0] = 1.569 + 0.0005 * episode.action[:, 0]
    episode.action[:, 1] = 0.04
    episode.state[:, 0] *= 1e-4  # Small, but not constant
    write_episode(tmp_path / "a.h5", ARM, episode, images)
    assert get_problem_messages(tmp_path) == [
        "warning: constant in the action: gripper.",
        "warning: nearly constant in the action: elbow.",
    ]


def test_validation_accepts_dimension_that_varies_between_episodes(tmp_path):
    for seed in range(2):
        write_acot_episode(tmp_path / f"{seed}.h5", frames=1, seed=seed)
    assert get_problem_messages(tmp_path) == []


@pytest.mark.parametrize("text", ["", " |  | "])
def test_validation_warns_about_blank_instruction(tmp_path, text):
    write_acot_episode(tmp_path / "a.h5")
    set_attributes(write_acot_episode(tmp_path / "b.h5"), instruction=text)
    episodes, (warning,) = read_valid_episodes(open_dataset(tmp_path))
    assert len(episodes) == 2
    assert all(fragment in warning.message for fragment in ("b.h5", "data.instruction", "--instruction"))


def test_validation_rejects_episode_without_frames_or_camera(tmp_path):
    assert "no frames" in get_problem_messages(write_acot_episode(tmp_path / "a.h5", frames=0))[0]
    assert (
        "error: there is no camera"
        in get_problem_messages(write_acot_episode(tmp_path / "b.h5", replace(ARM, cameras=())))[0]
    )


def test_raise_on_errors_truncates_long_list(tmp_path):
    write_acot_episode(tmp_path / "good.h5")
    for index in range(20):
        (tmp_path / f"{index}.h5").write_text("corrupt")
    with pytest.raises(AcotError, match="and 15 more") as exc_info:
        read_valid_episodes(open_dataset(tmp_path))
    assert len(str(exc_info.value).splitlines()) == 8


def test_inspect_prints_summary(tmp_path):
    write_acot_episode(tmp_path / "a.h5")
    result = run_inspect(tmp_path)
    assert result.exit_code == 0
    assert all(
        fragment in result.stdout for fragment in ("6 at 30 Hz", "elbow, gripper", TASKS[0], "No problems")
    )


def test_inspect_applies_config_and_instruction(tmp_path):
    file = write_aloha(tmp_path / "a.hdf5")
    baseline = json.loads(run_inspect(file, "--json").stdout)
    assert (baseline["fps"], baseline["instructions"], len(baseline["problems"])) == (None, [], 1)
    (tmp_path / "config.toml").write_text('[data]\nfps = 50\ninstruction = "wave"\n')
    result = run_inspect(file, "--json", "--config", tmp_path / "config.toml", "--instruction", "bow")
    expected = {
        "format": "aloha hdf5",
        "episodes": 1,
        "frames": 4,
        "fps": 50,
        "state_dim": 3,
        "action_dim": 2,
    }
    expected |= {"cameras": ["cam_high"], "instructions": ["bow"], "problems": []}
    assert expected.items() <= json.loads(result.stdout).items()


def test_inspect_reports_each_error_once_and_fails(tmp_path):
    write_acot_episode(tmp_path / "a.h5")
    (tmp_path / "b.h5").write_text("corrupt")
    result = run_inspect(tmp_path, "--json")
    (problem,) = json.loads(result.stdout)["problems"]
    assert (result.exit_code, problem["severity"]) == (1, "error")


def inspect_problems(cli, directory):
    return cli("data", "inspect", directory, "--json").json()["problems"]


def limit_to_episode(target_index, change):
    return lambda episode_index, episode, images: episode_index == target_index and change(episode, images)


def test_validation_locates_jump(cli, tmp_path):
    def add_jump(episode, images):
        episode.state[17:, 0] += 2.5

    (problem,) = inspect_problems(cli, write_acot_dataset(tmp_path, change=limit_to_episode(2, add_jump)))
    assert (problem["severity"], problem["episode"], problem["frame"]) == ("warning", "episode_00002.h5", 17)
    assert "state 'shoulder' jumps by 2." in problem["message"]


@pytest.mark.parametrize(
    ("columns", "factor", "severity"),
    [(slice(None), 57.3, "error"), (slice(None), 1 / 57.3, "error"), (2, 1000, "warning")],
)
def test_validation_reports_episode_unit_mismatch(cli, tmp_path, columns, factor, severity):
    def rescale_state(episode, images):
        episode.state[:, columns] *= factor

    problems = inspect_problems(
        cli, write_acot_dataset(tmp_path, 5, change=limit_to_episode(0, rescale_state))
    )
    assert {problem["episode"] for problem in problems} == {"episode_00000.h5"}
    assert [problem["severity"] for problem in problems if "units" in problem["message"]] == [severity]


@pytest.mark.parametrize(
    ("kind", "sizes", "expected_episodes"),
    [
        ("delta", [0.028], []),
        ("velocity", [40], []),
        ("unknown", [0.028, 0.05, 0.2], []),  # Other episodes lie between 0.028 and the median.
        ("unknown", [0.028], ["0"]),
    ],
)
def test_validation_accepts_rarely_used_axis(kind, sizes, expected_episodes):
    validator = MotionValidator(
        Embodiment("", tuple("abc"), tuple(Dimension(axis, kind=kind) for axis in "xyz"), ())
    )
    wave = np.sin(np.arange(60)[:, None] / 8 + np.arange(3))
    for episode_index, size in enumerate([*sizes, 1, 1, 1, 1, 1]):
        validator.add(Episode(str(episode_index), wave, wave * [size, 1, 1], [""] * 60))
    assert [
        problem.episode for problem in validator.find_problems() if "units" in problem.message
    ] == expected_episodes


def test_validation_reports_action_state_unit_mismatch(cli, tmp_path):
    def convert_action_to_degrees(episode_index, episode, images):
        episode.action[:, 0] *= 57.3

    (problem,) = inspect_problems(cli, write_acot_dataset(tmp_path, change=convert_action_to_degrees))
    assert "different units: elbow" in problem["message"]


@pytest.mark.parametrize(("level", "cause"), [(0, "is black"), (90, "never changes")])
def test_inspect_and_prepare_report_static_camera(cli, tmp_path, level, cause):
    write_acot_dataset(tmp_path, change=limit_to_episode(1, lambda _, images: images["top"].fill(level)))
    (problem,) = inspect_problems(cli, tmp_path)
    assert (problem["episode"], f"'top' {cause}" in problem["message"]) == ("episode_00001.h5", True)
    for _ in ("cache miss", "cache hit"):
        assert prepare_test_data(tmp_path).warnings == [f"episode_00001.h5: {problem['message']}"]


def test_inspect_and_train_locate_corrupt_frame(cli, tmp_path):
    root = write_lerobot(tmp_path / "data", "v3.0", storage="image")
    edit_rows(list_data_files(root)[0], lambda rows: rows[8][CAMERA].update(bytes=b"corrupt"))
    (problem,) = inspect_problems(cli, root)
    assert (problem["severity"], problem["episode"], problem["frame"]) == ("error", "episode 1", 3)
    cli("init", "tiny")
    for _ in ("cache miss", "cache hit"):
        result = cli("train", "config.toml")
        assert result.code == 1
        assert "episode 1" in result.err and "frame 3" in result.err
    assert not list(tmp_path.glob("runs/*/checkpoints/*"))


@pytest.mark.parametrize("seed", range(5))
def test_validation_accepts_normal_motion(tmp_path, seed):
    def add_normal_irregularities(episode_index, episode, images):
        """A binary gripper, an arm that starts late, and a joint that is idle in some episodes."""
        episode.action[:, 1] = episode.action[:, 1] > 0
        episode.state[:20] = episode.state[20]
        if episode_index % 3 == seed % 3:
            episode.state[:, 0] = 0
        episode.state[:] += np.random.default_rng(episode_index).normal(0, 1e-4, episode.state.shape)

    assert (
        get_problem_messages(
            write_acot_dataset(tmp_path, 8, first_seed=10 * seed, change=add_normal_irregularities, frames=60)
        )
        == []
    )


def test_validation_accepts_built_in_demonstrations(cli, demonstrations):
    assert all("constant" in problem["message"] for problem in inspect_problems(cli, demonstrations))


@pytest.mark.parametrize("name", ["sheet.png", "new/图.JPG"])
def test_contact_sheet_applies_image_corrections(cli, tmp_path, name):
    def fill_red_above_blue(episode_index, episode, images):
        for video in images.values():
            video[:, :4], video[:, 4:] = (255, 0, 0), (0, 0, 255)

    write_acot_dataset(tmp_path / "data", 2, change=fill_red_above_blue, frames=8)
    (tmp_path / "c.toml").write_text("data.rotate = { top = 180 }")
    assert (
        cli("data", "inspect", "data", "--config", "c.toml", "--sheet", name, "--json").json()["sheet"]
        == name
    )
    red, green, blue = np.asarray(Image.open(name))[:, -20].T > 200
    colors = [("red" if r else "blue") for r, g, b in zip(red, green, blue, strict=True) if r != b and not g]
    assert [color for color, _ in groupby(colors)] == ["red", "blue", "red", "blue", "red"]


def test_contact_sheet_shows_both_orders_if_color_order_is_unknown(cli, tmp_path):
    red = encode_png(np.full((8, 12, 3), (255, 0, 0), np.uint8))
    replace_dataset(
        write_aloha(tmp_path / "a.hdf5"), "observations/images/cam_high", data=np.array([red] * 4)
    )
    assert cli("data", "inspect", "a.hdf5", "--sheet", "sheet.png").code == 1
    assert {(255, 0, 0), (0, 0, 255)} <= set(map(tuple, np.asarray(Image.open("sheet.png"))[:, 100].tolist()))


def test_contact_sheet_requires_image_suffix_and_camera(cli, tmp_path):
    before = write_acot_episode(tmp_path / "a.h5", replace(ARM, cameras=())).read_bytes()
    assert "must end in .png or .jpg" in cli("data", "inspect", "a.h5", "--sheet", "a.h5").err
    assert "no image to draw" in cli("data", "inspect", "a.h5", "--sheet", "sheet.png").out
    assert snapshot_files(tmp_path) == {tmp_path / "a.h5": before}
