from dataclasses import replace

import numpy as np
import pytest

import acot
from acot.codec.codec import resize_with_padding, resolve_relative_dimensions
from acot.codec.statistics import MAX_NORMALIZED_VALUE, Statistics
from acot.codec.tokenizer import WordTokenizer, split_words
from acot.config import Config
from acot.data.frames import FrameTable
from acot.data.prepare import prepare_training_data
from acot.types import Dimension, make_default_names
from tests.data.builders import ARM, create_random_episode, write_acot_episode


@pytest.mark.parametrize("seed", range(8))
def test_decode_actions_inverts_encode_actions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    data = {"relative": bool(seed % 2), "normalization": ["mean_std", "quantile"][seed // 2 % 2]}
    data["path"] = write_acot_episode(tmp_path / "a.h5", frames=40, seed=seed)
    codec = prepare_training_data(Config(data=data, model={"action_width": 2 + seed})).codec
    actions, state = rng.normal(size=(5, 10, 2)), rng.normal(size=(5, 3))
    encoded = codec.encode_actions("actions", actions, state)
    assert encoded.shape == (5, 10, 2 + seed)
    assert not encoded[..., 2:].any()
    np.testing.assert_allclose(codec.decode_actions("actions", encoded, state), actions, atol=1e-5)


def test_future_frames_are_strided_and_clamped_to_episode():
    frames = FrameTable.from_episodes([create_random_episode(frames=length)[0] for length in (6, 4)])
    indices = frames.get_future_frames(np.array([1, 7]), np.arange(4) * 2)
    assert indices.tolist() == [[1, 3, 5, 5], [7, 9, 9, 9]]


@pytest.mark.parametrize("method", ["mean_std", "quantile"])
def test_compute_scaling_bounds_constant_dimensions_and_spikes(method):
    jitter = 1.569 + np.random.default_rng(0).uniform(-5e-4, 5e-4, 5000)
    columns = np.array([np.zeros(5000), jitter, np.arange(5000) == 7])
    center, scale = Statistics.from_stream(lambda: enumerate(columns), 3).compute_scaling(method)
    constant, nearly_constant, spike = np.abs((columns.T - center) / scale).max(0)
    assert (constant, spike) == (0, pytest.approx(MAX_NORMALIZED_VALUE))
    assert nearly_constant < 0.05


def test_relative_dimensions_default_to_declared_positions():
    named_embodiment = replace(ARM, actions=tuple(map(Dimension, "abc")))
    unnamed_embodiment = replace(
        ARM,
        state_names=make_default_names("state", 3),
        actions=tuple(map(Dimension, make_default_names("action", 3))),
    )
    assert resolve_relative_dimensions(ARM, True) == {0: 1}
    assert (
        resolve_relative_dimensions(ARM, False) == resolve_relative_dimensions(unnamed_embodiment, True) == {}
    )
    assert resolve_relative_dimensions(unnamed_embodiment, ["action_2"]) == {2: 2}
    with pytest.raises(acot.AcotError, match="no state dimension measures 'c'"):
        resolve_relative_dimensions(named_embodiment, ["c"])
    with pytest.raises(acot.AcotError, match="no state dimension measures 'gripper'"):
        resolve_relative_dimensions(ARM, ["gripper"])
    with pytest.raises(acot.AcotError, match="Did you mean 'elbow'"):
        resolve_relative_dimensions(ARM, ["elbo"])


def test_resize_with_padding_preserves_aspect_ratio_and_color():
    image = resize_with_padding(np.full((30, 60, 3), (0, 0, 255), np.uint8), 16)
    assert (image[4:12] == (0, 0, 255)).all()
    assert not image[:4].any()
    assert not image[12:].any()


def test_word_tokenizer_splits_and_drops_unknown_words():
    assert split_words(" Pick the BLUE doll! ") == ["pick", "the", "blue", "doll"]
    assert split_words("拿起球ok, नीला cafe\u0301") == ["拿", "起", "球", "ok", "नीला", "café"]
    tokenizer = WordTokenizer().extend_vocabulary(["pick it"])
    assert tokenizer.encode("Pick that, it") == [2, 1]
    assert tokenizer.find_unknown_words("Pick that, that") == ["that"]
