"""Test servers and clients. The stock ones implement openpi's array encoding independently of acot's."""

import threading
import time
from contextlib import contextmanager, suppress

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from acot.serving.config import ServerConfig
from acot.serving.server import PolicyServer
from acot.types import Dimension, Embodiment, Observation, Plan, Policy, make_default_names

TIMEOUT_SECONDS = 60  # Only a failing test waits this long.


def make_embodiment(cameras=("front", "wrist"), state_dim=7, action_dim=7, gripper_indices=()):
    dimensions = [
        Dimension(name, kind="gripper" if index in gripper_indices else "position")
        for index, name in enumerate(make_default_names("action", action_dim))
    ]
    return Embodiment("", make_default_names("state", state_dim), tuple(dimensions), tuple(cameras), 10)


def make_image(seed, height=8, width=12):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def make_observation(value=0.0, instruction="go"):
    return Observation({"front": make_image(0), "wrist": make_image(1)}, np.full(7, value), instruction)


def make_message(value=0.0, **changes):
    observation = make_observation(value)
    return {"images": observation.images, "state": observation.state, "prompt": "go"} | changes


class FakePolicy(Policy):
    """Returns seeded noise whose first value is `state[0]`. It blocks while `can_plan` is cleared."""

    def __init__(self, embodiment=None, action_horizon=10, reference_horizon=15):
        self.embodiment = embodiment or make_embodiment()
        self.action_horizon, self.reference_horizon = action_horizon, reference_horizon
        self.batches, self.can_plan = [], threading.Event()
        self.can_plan.set()

    def plan_batch(self, requests):
        self.batches.append(list(requests))
        assert self.can_plan.wait(TIMEOUT_SECONDS)
        return [self._plan_request(request) for request in requests]

    def _plan_request(self, request):
        if request.observation.instruction == "crash":
            raise RuntimeError("a secret of the server")
        shape = (request.samples, self.action_horizon + self.reference_horizon, self.embodiment.action_dim)
        values = np.random.default_rng(request.seed).random(shape, np.float32)
        values[:, 0, 0] = np.nan if request.observation.instruction == "nan" else request.observation.state[0]
        chunks, references = np.split(values, [self.action_horizon], 1)
        return Plan(chunks, np.arange(self.action_horizon), references, np.arange(self.reference_horizon) * 2)


@contextmanager
def run_server(policy, **config):
    """Serve `policy` on a free loopback port. Yield the server, with its address in `url`."""
    stop_event = threading.Event()
    server = PolicyServer(policy, ServerConfig(**{"port": 0} | config))
    inference_thread = threading.Thread(target=server.process_requests, args=(stop_event,))
    with server.start_listening() as server.url:
        inference_thread.start()
        try:
            yield server
        finally:
            stop_event.set()
            if isinstance(policy, FakePolicy):
                policy.can_plan.set()
    inference_thread.join()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def encode_message(value):
    def encode_array(array):
        if isinstance(array, np.generic):
            return {b"__npgeneric__": True, b"data": array.item(), b"dtype": array.dtype.str}
        return {
            b"__ndarray__": True,
            b"data": array.tobytes(),
            b"dtype": array.dtype.str,
            b"shape": array.shape,
        }

    return msgpack.packb(value, default=encode_array)


def decode_message(data):
    def decode_array(fields):
        if b"__ndarray__" not in fields:
            return fields
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])

    return msgpack.unpackb(data, object_hook=decode_array)


class StockClient:
    def __init__(self, connection):
        self.connection, self.metadata = connection, decode_message(connection.recv(TIMEOUT_SECONDS))

    def send(self, request):
        self.connection.send(encode_message(request) if isinstance(request, dict) else request)

    def receive_reply(self):
        reply = self.connection.recv(TIMEOUT_SECONDS)
        return reply if isinstance(reply, str) else decode_message(reply)

    def request_actions(self, request):
        self.send(request)
        return self.receive_reply()


@contextmanager
def connect_stock_client(url, **options):
    with connect(url, compression=None, proxy=None, open_timeout=TIMEOUT_SECONDS, **options) as connection:
        yield StockClient(connection)


@contextmanager
def run_stock_server(handler, metadata=b"\x80"):
    """Yield a fake openpi server's URL. `handler` maps a request to a dict, a frame or a list of them."""

    def handle_connection(connection):
        with suppress(ConnectionClosed):
            connection.send(metadata)
            for frame in connection:
                replies = handler(decode_message(frame))
                for reply in replies if isinstance(replies, list) else [replies]:
                    connection.send(encode_message(reply) if isinstance(reply, dict) else reply)

    with serve(
        handle_connection, "127.0.0.1", 0, compression=None, max_size=None, close_timeout=0.1
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
