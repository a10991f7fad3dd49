"""The server's safety checks for clients that send actions to the arm unchecked."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import acot
from acot.codec.statistics import Statistics
from acot.compatibility.orientation import ImageSummary
from acot.compatibility.signature import DataSummary, Signature
from acot.types import Dimension, Plan, Policy, PolicyMetadata
from tests.serving.peers import (
    FakePolicy,
    connect_stock_client,
    make_embodiment,
    make_image,
    make_message,
    make_observation,
    run_server,
)

UNIT_RANGE_STATISTICS = Statistics(*((value,) * 7 for value in (0.0, 0.5, -1.0, -1.0, 1.0, 1.0)))


class ConstantPolicy(Policy):
    """Repeats `compute_action(state)` for the whole chunk. It was trained on states from -1 to 1."""

    def __init__(self, embodiment, compute_action):
        self.embodiment, self.compute_action = embodiment, compute_action
        self.metadata = PolicyMetadata(signature=Signature(embodiment, state=UNIT_RANGE_STATISTICS))

    def plan_batch(self, requests):
        actions = (np.float32(self.compute_action(request.observation.state)) for request in requests)
        chunks = (np.tile(action, (1, 3, 1)) for action in actions)
        return [Plan(chunk, np.arange(3), chunk, np.arange(3)) for chunk in chunks]


@pytest.mark.parametrize(
    ("kind", "compute_action", "is_jump"),
    [
        ("position", np.zeros_like, True),
        ("unknown", np.zeros_like, True),
        ("position", lambda state: state - 0.1, False),
        ("delta", np.zeros_like, False),
        ("gripper", np.zeros_like, False),
    ],
)
@pytest.mark.parametrize("position", [4.0, -4.0])
def test_server_warns_about_outlier_state_and_rejects_jump(kind, compute_action, is_jump, position, caplog):
    caplog.set_level(logging.INFO, "acot")
    actions = tuple(Dimension(name, kind=kind) for name in make_embodiment().action_names)
    policy = ConstantPolicy(replace(make_embodiment(), actions=actions), compute_action)
    state = position * np.eye(7)[2]
    with run_server(policy) as server, connect_stock_client(server.url) as client:
        reply_before, reply, reply_after = (
            client.request_actions(make_message(state=state * scale)) for scale in (0.25, 1, 0.25)
        )
        native_plan = acot.load(server.url).plan(replace(make_observation(), state=state))
    assert "warning" not in {**reply_before, **reply_after}
    if is_jump:
        assert f"would jump: state_2 is {position:g}" in reply
    else:
        assert "data in state_2" in reply["warning"]
    assert len(caplog.messages) == 1
    np.testing.assert_allclose(native_plan.actions[0], compute_action(state))


def test_server_rejects_rotated_image_until_corrected():
    upright = make_image(0, 12, 12)
    summary = DataSummary(images={"front": ImageSummary.from_images([upright])})
    policy = FakePolicy()
    policy.metadata = PolicyMetadata(signature=Signature(policy.embodiment, summary=summary))
    with run_server(policy) as server, connect_stock_client(server.url) as client:
        rejected, accepted = (
            client.request_actions(make_message(images={"front": image, "wrist": upright}))
            for image in (upright[::-1, ::-1], upright)
        )
        assert acot.load(server.url).metadata.signature == policy.metadata.signature
    assert "180 degrees" in rejected and "actions" in accepted


@pytest.mark.parametrize("droid_actions", ["velocity", "position"])
@pytest.mark.parametrize("kind", ["velocity", "position", "unknown"])
def test_server_validates_droid_action_type(kind, droid_actions):
    embodiment = make_embodiment(("wrist_image_left",), 8, 8)
    embodiment = replace(
        embodiment, actions=tuple(replace(action, kind=kind) for action in embodiment.actions)
    )
    values = {"wrist_image_left": make_image(0), "joint_position": np.zeros(7), "gripper_position": 0.0}
    with (
        run_server(FakePolicy(embodiment), droid_actions=droid_actions) as server,
        connect_stock_client(server.url) as client,
    ):
        reply = client.request_actions(
            {f"observation/{key}": value for key, value in values.items()} | {"prompt": "go"}
        )
    assert isinstance(reply, dict) == (kind in (droid_actions, "unknown"))
    assert isinstance(reply, dict) or "--droid-actions" in reply


def test_server_sends_reset_pose_in_metadata(cli):
    with (
        run_server(FakePolicy(), reset_pose=(0, -1.5, 1.5, 0, 0, 0)) as server,
        connect_stock_client(server.url) as client,
    ):
        assert client.metadata["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0]
    for pose in ("0,1", "0,-90,90,0,0,0", "0,0,0,0,0,nan", "home"):
        assert "6 angles in radians" in cli("serve", "missing", "--reset-pose", pose).err
