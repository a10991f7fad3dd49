import numpy as np
import pytest
import tomli

from acot.codec.codec import resolve_relative_dimensions
from acot.data.dataset import UNKNOWN_COLOR_ORDER_ERROR
from acot.errors import AcotError
from tests.data.layouts import (
    assert_images_close,
    create_values,
    create_video,
    edit_hdf5,
    encode_jpegs,
    format_problems,
    get_action_kinds,
    open_with_config,
    write_cobot,
)

BIMANUAL_KINDS = (["position"] * 6 + ["gripper"]) * 2


@pytest.mark.parametrize("storage", ["padded", "strings", "ragged"])
def test_aloha_requires_color_order_for_encoded_images(tmp_path, storage):
    write_cobot(tmp_path, storage)
    assert open_with_config(tmp_path).problems == [UNKNOWN_COLOR_ORDER_ERROR]
    assert_images_close(
        open_with_config(tmp_path, color_order="rgb").iter_frames(1, "cam_high"), create_video(1)[..., ::-1]
    )
    dataset = open_with_config(tmp_path, color_order="bgr")
    assert (dataset.problems, dataset.embodiment.cameras) == ([], ("cam_high", "cam_right_wrist"))
    assert_images_close(dataset.iter_frames(1, "cam_high"), create_video(1))
    assert_images_close(dataset.iter_frames(1, "cam_right_wrist"), create_video(1) // 2)


def test_aloha_reports_truncated_image(tmp_path):
    encoded = encode_jpegs(create_video(0))
    encoded[4] = encoded[4][:300]
    edit_hdf5(write_cobot(tmp_path) / "episode_0.hdf5", {"observations/images/cam_high": np.array(encoded)})
    with pytest.raises(AcotError, match=r"episode_0\.hdf5: frame 4 of .*cam_high cannot be decoded"):
        list(open_with_config(tmp_path).iter_frames(0, "cam_high"))


def test_aloha_infers_bimanual_embodiment_from_width(tmp_path):
    dataset = open_with_config(write_cobot(tmp_path, "arrays", episodes=(10, 2)))
    assert (dataset.problems, dataset.embodiment.fps, get_action_kinds(dataset)) == ([], None, BIMANUAL_KINDS)
    assert resolve_relative_dimensions(dataset.embodiment, True) == {
        index: index for index in range(13) if index != 6
    }
    np.testing.assert_allclose(dataset.read_episode(0).action, create_values(2, 14), rtol=1e-6)
    assert set(get_action_kinds(open_with_config(tmp_path, state=["observations/qvel"]))) == {"unknown"}


def test_aloha_suggested_config_adds_base_velocity(tmp_path):
    write_cobot(tmp_path, "arrays", base_speed=0.25)
    dataset = open_with_config(
        tmp_path, **tomli.loads(format_problems(open_with_config(tmp_path)).partition("set: ")[2])
    )
    assert (dataset.problems, get_action_kinds(dataset)) == ([], [*BIMANUAL_KINDS, "velocity", "velocity"])
    assert (dataset.read_episode(0).action[:, 14:] == 0.25).all()
