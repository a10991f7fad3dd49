import itertools
import socket
import threading
from dataclasses import replace

import numpy as np
import pytest

import acot
from acot.control.blending import blend_with_previous
from acot.errors import AcotError
from acot.monitoring.monitor import Monitor
from acot.serving.client import ServerWarning
from acot.serving.messages import PolicyDescription
from acot.types import Observation, Request
from tests.serving.peers import (
    TIMEOUT_SECONDS,
    FakePolicy,
    encode_message,
    make_embodiment,
    make_image,
    make_observation,
    run_server,
    run_stock_server,
    wait_until,
)

CHUNK = np.arange(70.0).reshape(10, 7)


def test_remote_policy_matches_local_policy(trained_run, monkeypatch):
    local = acot.load(trained_run, device="cpu")
    monitor = Monitor(local.monitor().scale, 0.25)
    monkeypatch.setattr(local, "monitor", lambda: monitor)
    images = {"front": make_image(0, 90, 160), "wrist": make_image(1, 3, 20), "unused": None}
    observation = Observation(images, np.array(local.codec.statistics["state"].mean), "pick the red cube")
    first_plan = local.plan(observation, seed=1, samples=2)
    requests = [
        Request(observation, seed=2**63 + 5, samples=np.int64(3)),
        Request(observation, reference=first_plan.reference),
        Request(observation, seed=4, previous=first_plan, executed=3, delay=2),
    ]
    with run_server(local) as server:
        remote = acot.load(server.url, embodiment=make_embodiment())
        for remote_plan, local_plan in zip(
            remote.plan_batch(requests), local.plan_batch(requests), strict=True
        ):
            for name, value in vars(local_plan).items():
                np.testing.assert_array_equal(getattr(remote_plan, name), value, strict=True)
        with pytest.warns(ServerWarning, match="out-of-vocabulary words: gently"):
            remote.check_instruction("gently pick")
        with pytest.warns(ServerWarning, match="out-of-vocabulary words: gently"):
            remote.plan(replace(observation, instruction="gently pick"))
        with pytest.raises(AcotError, match="No word of the instruction"):
            remote.check_instruction("xyzzy")
        with pytest.raises(AcotError, match="units of the training data"):
            remote.plan(replace(observation, state=observation.state * 1000))
    assert remote.embodiment == local.embodiment
    assert remote.metadata.signature.state == local.codec.statistics["state"]
    assert remote.monitor().threshold == 0.25
    np.testing.assert_array_equal(remote.monitor().scale, local.monitor().scale)
    with pytest.raises(AcotError, match="checkpoint directory"):
        _ = remote.manifest


def test_remote_policy_splits_batch_to_server_limits():
    def make_requests(image_size, request_count):
        images = dict.fromkeys(("front", "wrist"), make_image(0, image_size, image_size))
        return [
            Request(replace(make_observation(float(index)), images=images)) for index in range(request_count)
        ]

    with run_server(policy := FakePolicy(), max_batch=4, max_message_mb=1) as server:
        remote = acot.load(server.url)
        assert remote.plan_batch([]) == []
        for image_size, request_count in [(8, 9), (256, 3)]:
            assert [
                plan.actions[0, 0] for plan in remote.plan_batch(make_requests(image_size, request_count))
            ] == [*range(request_count)]
        with pytest.raises(AcotError, match="--max-message-mb"):
            remote.plan_batch(make_requests(512, 1))
    assert [len(batch) for batch in policy.batches] == [4, 4, 1, 2, 1]


def test_remote_policy_discards_reply_after_timeout():
    release_event = threading.Event()

    def handle_request(request):
        if request["prompt"] == "slow":
            release_event.wait(TIMEOUT_SECONDS)
        return {"actions": CHUNK + request["observation/state"][0]}

    with run_stock_server(handle_request) as url:
        remote = acot.load(f"{url}?timeout=0.05", embodiment=make_embodiment())
        with pytest.raises(AcotError, match=r"timed out after 0.05 s.*\?timeout="):
            remote.plan(make_observation(1.0, "slow"))
        release_event.set()
        remote.options.timeout = TIMEOUT_SECONDS
        assert remote.plan(make_observation(2.0)).actions[0, 0] == 2


def test_remote_policy_rejects_unsolicited_reply():
    with run_stock_server(lambda request: [{"actions": CHUNK}] * 2) as url:
        remote = acot.load(url, embodiment=make_embodiment())
        remote.plan(make_observation())
        wait_until(lambda: remote._connection._websocket.recv_messages.frames.qsize())
        with pytest.raises(AcotError, match="unsolicited message"):
            remote.plan(make_observation())


def test_remote_policy_times_out_when_send_blocks():
    release_event = threading.Event()
    with run_server(FakePolicy()) as server:
        remote = acot.load(f"{server.url}?timeout=0.1")
        (connection,) = server._accepted_connections
        connection.loop.call_soon_threadsafe(release_event.wait, TIMEOUT_SECONDS)
        images = dict.fromkeys(("front", "wrist"), np.zeros((2200, 2200, 3), np.uint8))
        try:
            with pytest.raises(AcotError, match="timed out after"):
                remote.plan(replace(make_observation(), images=images))
        finally:
            release_event.set()


def test_load_reports_refused_connection_and_connect_timeout():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(AcotError, match="connection refused"):
            acot.load(url)
        listener.listen()
        with pytest.raises(AcotError, match=r"\?connect_timeout="):
            acot.load(f"{url}?connect_timeout=0.05")


def test_remote_policy_rejects_changed_policy_on_reconnect():
    with run_server(FakePolicy()) as server:
        remote = acot.load(server.url)
        remote.close()
        assert remote.plan(make_observation(1.0)).actions[0, 0] == 1
        remote.close()
        description = PolicyDescription(embodiment=replace(make_embodiment(), fps=50))
        server.metadata = server.metadata.model_copy(update={"policy": description})
        with pytest.raises(AcotError, match="policy has changed"):
            remote.plan(make_observation())


def test_remote_policy_sends_and_redacts_api_key_and_bypasses_proxy_on_loopback(monkeypatch):
    with run_server(FakePolicy(), api_key="sesame") as server, run_server(FakePolicy()) as unused_proxy:
        for variable in ("http_proxy", "https_proxy", "ws_proxy"):
            monkeypatch.setenv(variable, unused_proxy.url.replace("ws", "http"))
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        for key, cause in [
            ("", "requires an API key"),
            ("hunter2", "rejected the API key"),
            ("hunter2\nx", "one line"),
        ]:
            monkeypatch.setenv("ACOT_API_KEY", key)
            with pytest.raises(AcotError, match=cause) as error_info:
                acot.load(server.url)
            assert "hunter2" not in str(error_info.value)
        monkeypatch.setenv("ACOT_API_KEY", "sesame\n")
        assert acot.load(server.url).embodiment == make_embodiment()
    with (
        run_stock_server(lambda request: "bad key sesame") as url,
        pytest.raises(AcotError, match=r"bad key \[key"),
    ):
        acot.load(url, embodiment=make_embodiment()).plan(make_observation())


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("ws://", "must have the form"),
        ("ws://{}x", "must have the form"),
        ("ws://me:hunter2@{}", "ACOT_API_KEY"),
        ("ws://{}?api_key=hunter2", "ACOT_API_KEY"),
        ("ws://{}?hunter2", "name=value"),
        ("ws://{}?timout=1", "Did you mean 'timeout'"),
        ("ws://{}?timeout=nan", "timeout"),
        ("ws://{}?ca=a.pem", "not encrypted"),
        ("ws://{}?layout=alooha", "Did you mean 'aloha'"),
        ("ws://{}?layout=aloha", "cameras=A,B"),
        ("ws://{}?cameras=frnt", "Did you mean 'front'"),
    ],
)
def test_load_rejects_invalid_address(template, cause):
    with run_stock_server(dict) as url, pytest.raises(AcotError, match=cause) as error_info:
        acot.load(template.format(url.removeprefix("ws://")), embodiment=make_embodiment())
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("cameras", "options", "expected_indices"),
    [
        (("wrist", "front"), "", {"observation/image": 1, "observation/wrist_image": 0}),
        (("cam_left_wrist", "cam_high"), "", {"cam_high": 1, "cam_left_wrist": 0}),
        (("top_head", "hand_right"), "", {"top_head": 0, "hand_right": 1}),
        (("cam_high", "cam_right_wrist"), "?layout=agilex", {"top_head": 0, "hand_right": 1}),
        (("a", "b"), "", {"a": 0, "b": 1}),
        (("a", "b", "c"), "?layout=aloha&cameras=c,a", {"cam_high": 2, "cam_left_wrist": 0}),
    ],
)
def test_remote_policy_sends_stock_server_layout(cameras, options, expected_indices):
    received = []
    images = {name: np.full((48, 64, 3), (index, 7, 9), np.uint8) for index, name in enumerate(cameras)}
    with run_stock_server(lambda request: received.append(request) or {"actions": CHUNK}) as url:
        acot.load(url + options, embodiment=make_embodiment(cameras)).plan(
            Observation(images, np.ones(7), "go")
        )
    (request,) = received
    assert request.pop("prompt") == "go"
    if "images" in request:
        assert request.pop("state").shape == (7,)
        received_images = {name: value.transpose(1, 2, 0) for name, value in request["images"].items()}
    else:
        assert request.pop("observation/state").shape == (7,)
        received_images = request
    assert {name: value[112, 112].tolist() for name, value in received_images.items()} == {
        name: [index, 7, 9] for name, index in expected_indices.items()
    }
    assert all(value.shape == (224, 224, 3) and not value[:28].any() for value in received_images.values())


def test_remote_policy_blends_stock_chunks_and_requires_reference_stride():
    call_counter = itertools.count()
    with run_stock_server(
        lambda request: {"actions": CHUNK + next(call_counter), "coarse_actions": CHUNK[:4]}
    ) as url:
        with pytest.raises(AcotError, match="stock openpi"):
            acot.load(url)
        remote = acot.load(url, embodiment=make_embodiment())
        first_plan = remote.plan(make_observation(), samples=2)
        request = Request(make_observation(), previous=first_plan, executed=4, delay=2)
        (second_plan,) = remote.plan_batch([request])
        plan_with_reference = acot.load(f"{url}?reference_stride=2", embodiment=make_embodiment()).plan(
            make_observation()
        )
        with pytest.raises(AcotError, match="no reference"):
            remote.plan(make_observation(), reference=CHUNK)
    np.testing.assert_array_equal(first_plan.action_samples, [CHUNK, CHUNK + 1])
    np.testing.assert_array_equal(second_plan.actions[:2], CHUNK[4:6])
    np.testing.assert_allclose(
        second_plan.action_samples,
        blend_with_previous(CHUNK[None] + 2, request, make_embodiment()),
        rtol=1e-6,
    )
    assert first_plan.reference is None and remote.monitor() is None
    assert plan_with_reference.reference_steps.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({}, "array of numbers"),
        ({"actions": CHUNK[:, :6]}, "has shape"),
        ({"actions": np.ones((10, 32))}, "has shape"),
        ({"actions": CHUNK[:0]}, "has shape"),
        ({"actions": CHUNK * np.nan}, "finite"),
        ({"actions": CHUNK * 1e300}, "finite"),
        (b"\xc1", "cannot be decoded"),
        (bytes(2**20 + 1), "exceeds the limit"),
        (
            "Traceback (most recent call last):\n  File\nKeyError: 'images'\n",
            "with KeyError.*layout 'libero'",
        ),
        ("\x1b[2J\r\n" + "x" * 10**5, r"\\x1b\[2J xxx"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_remote_policy_reports_invalid_reply_with_sanitized_error(reply, cause, monkeypatch):
    monkeypatch.setattr("acot.serving.connection.MAX_REPLY_MEGABYTES", 1)
    with run_stock_server(lambda request: reply) as url, pytest.raises(AcotError, match=cause) as error_info:
        acot.load(url, embodiment=make_embodiment()).plan(make_observation())
    assert str(error_info.value).isprintable() and len(str(error_info.value)) < 1100


def test_remote_policy_validates_native_replies_and_metadata():
    with run_server(FakePolicy()) as server:
        metadata = server.metadata.model_dump(mode="json")
    plan = vars(FakePolicy().plan(make_observation()))
    for batch_replies in (
        None,
        [],
        [1],
        [{}],
        [{"acot": plan | {"action_steps": np.zeros(10)}}],
        [{"acot": plan}] * 2,
    ):
        with (
            run_stock_server(
                lambda _, replies=batch_replies: {"acot_batch": replies}, encode_message({"acot": metadata})
            ) as url,
            pytest.raises(AcotError, match="not a valid plan"),
        ):
            acot.load(url).plan(make_observation())
    wrong_scale = metadata["policy"] | {"monitor_scale": [1.0]}
    for invalid_metadata in (
        1,
        metadata | {"version": 2},
        metadata | {"version": CHUNK},
        metadata | {"policy": wrong_scale},
    ):
        with (
            run_stock_server(dict, encode_message({"acot": invalid_metadata})) as url,
            pytest.raises(AcotError, match="metadata"),
        ):
            acot.load(url)
