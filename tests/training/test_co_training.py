"""One policy for several camera sets, control frequencies and robots."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import acot
from acot.checkpoints.selection import open_checkpoint
from acot.config import DatasetConfig, ModelConfig, load_config
from acot.data.prepare import prepare_training_data
from acot.errors import AcotError
from acot.evaluation.stored_settings import open_with_training_config
from acot.model.backbone import DataShape, NetworkInputs
from acot.model.network import ActionTensors, Network
from tests.data.builders import ARM, TASKS, prepare_test_data, write_acot_dataset
from tests.training.co_training import (
    EMBODIMENTS,
    FULL,
    GANTRY,
    SLOW,
    TOP_ONLY,
    build_config,
    create_observation,
    write_datasets,
)

pytestmark = pytest.mark.usefixtures("disable_plots")


def convert_state_to_degrees(episode_index, episode, images):
    episode.state[:] *= 57.3


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(paths, tmp_path_factory, disable_plots):
    directory = tmp_path_factory.mktemp("run")
    acot.train(build_config(paths.values(), directory, steps=1))
    return directory


def test_batch_equals_each_embodiments_own_encoding(paths):
    data = prepare_test_data(mix=[{"path": path} for path in paths.values()], held_out=0)
    codecs = {entry.codec.layout.name: entry.codec for entry in data.embodiments}
    assert codecs[FULL].statistics == codecs[TOP_ONLY].statistics != codecs[SLOW].statistics
    assert codecs[GANTRY].statistics == prepare_test_data(paths[GANTRY], held_out=0).codec.statistics
    frames = np.random.default_rng(0).choice(len(data.training), 24)
    batch = data.load_batch(frames)
    for index, frame in enumerate(frames):
        name = list(paths)[frame // 80]
        codec, episode = codecs[name], acot.open_dataset(paths[name])[frame // 40 % 2]
        images = {camera: episode.images[camera][frame % 40] for camera in codec.embodiment.cameras}
        state = episode.state[frame % 40][None]
        pixels = codec.preprocess_images(acot.Observation(images, state[0], TASKS[0]))[None]
        for actual, expected in zip(
            batch.inputs[1:], codec.encode_inputs(pixels, state, TASKS[:1])[1:], strict=True
        ):
            np.testing.assert_array_equal(actual[index], expected[0])
        assert batch.inputs[0][index].any((1, 2, 3)).tolist() == [name in (FULL, SLOW), True]
        assert batch.inputs[1][index].tolist() == [name in (FULL, SLOW), True]
        assert batch.inputs[4][index, 4:].tolist() == [name == SLOW, name == GANTRY]
        assert batch.action_mask[index].tolist() == [True, True, name == GANTRY, name == GANTRY]
        decoded = codec.decode_actions("actions", batch.actions[index][None], state)
        np.testing.assert_allclose(decoded[0, 0], episode.action[frame % 40], atol=1e-4)


def test_loss_excludes_padded_action_dimensions():
    torch.manual_seed(0)
    network = Network(config := ModelConfig(image_size=16), DataShape(1, 2, 3, 4))
    mask = torch.ones(2, 1, dtype=bool)
    inputs = NetworkInputs(torch.rand(2, 1, 16, 16, 3), mask, mask.long(), mask, torch.randn(2, 2))
    horizons = config.action_horizon, config.reference_horizon
    targets, noise = (
        ActionTensors(*(torch.randn(count, length, 3) for length in horizons)) for count in (2, 4)
    )
    action_mask = torch.tensor([[True, True, False], [True, False, False]])
    network(inputs, targets, noise, torch.rand(4), action_mask=action_mask).total.backward()
    for expert in (network.ear, network.head):
        assert expert.out.weight.grad.any(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("embodiment", "change", "message"),
    [
        (replace(ARM, cameras=("tpo",)), None, "also has the camera 'tpo'"),
        (replace(ARM, cameras=("top",), fps=15), convert_state_to_degrees, "seems to be in other units"),
        (replace(EMBODIMENTS[GANTRY], robot="arm"), None, "set a different robot"),
        (replace(ARM, robot=""), None, "does not record its robot"),
    ],
)
def test_mix_rejects_a_mistake(paths, tmp_path, embodiment, change, message):
    mix = [paths[FULL], paths[GANTRY], write_acot_dataset(tmp_path, 2, embodiment, change=change)]
    with pytest.raises(AcotError, match=message):
        prepare_test_data(mix=[{"path": path} for path in mix])


def test_override_that_every_mix_table_shadows_raises(paths):
    tables = [{"path": path, "trim_idle": True} for path in paths.values()]
    with pytest.raises(AcotError, match=r"data\.trim_idle has no effect"):
        prepare_training_data(load_config({"data": {"mix": tables}}, ["data.trim_idle=false"]))


def test_dataset_keeps_its_settings_under_another_embodiment(paths, run):
    manifest = open_checkpoint(f"{run}#{TOP_ONLY}")[1]
    manifest.other_datasets[0].settings = DatasetConfig(rotate=180)
    rotations = [
        open_with_training_config(paths[name], manifest, DatasetConfig()).config.rotate
        for name in (FULL, TOP_ONLY)
    ]
    assert rotations == [180, None]


def test_name_prefix_selects_all_cameras(run):
    assert open_checkpoint(f"{run}#arm:30hz")[1].embodiment_name == FULL
    with pytest.raises(AcotError, match="several embodiments"):
        open_checkpoint(f"{run}#arm")


@pytest.mark.parametrize(("name", "embodiment"), EMBODIMENTS.items())
def test_load_selects_by_name_or_by_robot(run, name, embodiment):
    by_name, by_robot = acot.load(f"{run}@1#{name}"), acot.load(run, embodiment=embodiment)
    assert by_name.embodiment == by_robot.embodiment == embodiment
    assert by_robot.metadata.location.endswith(f"#{name}")
    assert by_name.plan(create_observation(embodiment)).actions.shape == (10, embodiment.action_dim)


@pytest.mark.parametrize(
    ("embodiment", "message"),
    [
        (None, "has several embodiments"),
        ("gantri", "Did you mean 'gantry'"),
        (replace(ARM, fps=None), "several embodiments that match"),
        (replace(ARM, fps=50), r"arm:15hz \(the control frequency is 50 Hz"),
    ],
)
def test_load_rejects_an_ambiguous_or_unknown_embodiment(run, embodiment, message):
    with pytest.raises(AcotError, match=message):
        acot.load(run, embodiment=embodiment)


def test_policy_accepts_only_trained_camera_sets(run):
    policy, observation = acot.load(run, embodiment=FULL), create_observation(ARM)
    wrist, top = observation.images.values()
    top_only = replace(observation, images={"top": top})
    plans = policy.plan_batch([acot.Request(top_only), acot.Request(observation)])
    expected = acot.load(run, embodiment=TOP_ONLY).plan(observation)
    np.testing.assert_allclose(plans[0].actions, expected.actions, atol=1e-5)
    assert not np.allclose(plans[1].actions, expected.actions, atol=1e-5)
    for images in ({"wrist": wrist}, {"top": top, "wirst": wrist}):
        with pytest.raises(AcotError, match="missing the camera"):
            policy.plan(replace(observation, images=images))
    with pytest.raises(AcotError, match="missing the camera 'wrist'"):
        acot.load(run, embodiment=SLOW).plan(top_only)
