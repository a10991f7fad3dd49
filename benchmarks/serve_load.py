"""Load-test the policy server on the loopback interface with eight clients that verify every response.

Usage: python benchmarks/serve_load.py [--requests 10000] [--openpi CHECKOUT]

The policy computes a trivial function of the request's images, state and prompt, so a misrouted response is
detected and only the server's overhead is timed. A request has three 224 px images in the layout of ALOHA's
client. One request in ten is malformed, and a client reconnects after every 100.
With --openpi, one client then times that checkout's server and acot's alternately, with the same policy.
"""

import argparse
import importlib.util
import json
import multiprocessing
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
from websockets.sync.client import ClientConnection, connect

from acot.serving.config import ServerConfig
from acot.serving.serialization import MEGABYTE, pack_message, unpack_message
from acot.serving.server import PolicyServer
from acot.types import Dimension, Embodiment, Observation, Plan, Policy, Request, make_default_names

CLIENT_COUNT, RECONNECT_INTERVAL, ACTION_HORIZON = 8, 100, 30
CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
FAILING_PROMPT = "fail in the policy"
# Each turns a valid request into a malformed one.
CORRUPTIONS: list[Callable[[dict[str, Any]], bytes | str]] = [
    lambda request: pack_message(request)[:-9],
    lambda request: "text",
    lambda request: b"\x91" * 500 + b"\x00",
    lambda request: pack_message(request | {"state": request["state"][:5]}),
    lambda request: pack_message(request | {"state": request["state"] * np.nan}),
    lambda request: pack_message(request | {"images": {}}),
    lambda request: pack_message(request | {"prompt": 7}),
    lambda request: pack_message(request | {"prompt": FAILING_PROMPT}),
    lambda request: pack_message(request | {"acot": {"samples": 10**9}}),
]


def compute_chunk(observation: Observation) -> np.ndarray:
    chunk = np.tile(observation.state.astype(np.float32), (ACTION_HORIZON, 1))
    chunk[1, :9] = np.concatenate([observation.images[camera][1, 2] for camera in CAMERAS])
    chunk[2, 0] = int(observation.instruction)
    return chunk


def convert_to_observation(message: dict[str, Any]) -> Observation:
    images = {name: image.transpose(1, 2, 0) for name, image in message["images"].items()}
    return Observation(images, message["state"], message["prompt"])


class EchoPolicy(Policy):
    embodiment = Embodiment(
        "", make_default_names("state", 14), tuple(map(Dimension, make_default_names("action", 14))), CAMERAS
    )

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        return [
            Plan(compute_chunk(request.observation)[None], np.arange(ACTION_HORIZON)) for request in requests
        ]


def generate_requests(client_index: int, image_size: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(client_index)
    images = {
        camera: rng.integers(256, size=(3, image_size, image_size), dtype=np.uint8) for camera in CAMERAS
    }
    while True:
        for image in images.values():
            image[:, 1, 2] = rng.integers(256, size=3)
        yield {"images": images, "state": rng.normal(size=14), "prompt": str(rng.integers(2**24))}


@contextmanager
def open_connection(url: str) -> Iterator[ClientConnection]:
    with connect(url, compression=None, proxy=None) as connection:
        connection.recv(60)
        yield connection


def run_client(
    url: str, client_index: int, request_count: int, image_size: int, on_response: Callable[[], None]
) -> Counter[str]:
    counts: Counter[str] = Counter()
    requests = generate_requests(client_index, image_size)
    for start in range(0, request_count, RECONNECT_INTERVAL):
        with open_connection(url) as connection:
            for index in range(start, min(request_count, start + RECONNECT_INTERVAL)):
                request, is_corrupt = next(requests), (index + client_index) % 10 == 0
                corrupt = CORRUPTIONS[(index // 10 + client_index) % len(CORRUPTIONS)]
                connection.send(corrupt(request) if is_corrupt else pack_message(request))
                reply = connection.recv(60)
                if isinstance(reply, str):
                    counts["rejected" if is_corrupt and "Traceback" not in reply else "incorrect"] += 1
                else:
                    expected = compute_chunk(convert_to_observation(request))
                    is_correct = not is_corrupt and np.array_equal(unpack_message(reply)["actions"], expected)
                    counts["correct" if is_correct else "incorrect"] += 1
                on_response()
    return counts


def run_load_test(
    url: str, request_count: int, image_size: int, on_response: Callable[[], None] = lambda: None
) -> Counter[str]:
    """Count the correct and incorrect responses, and the rejected malformed requests."""

    def run_assigned_requests(client_index: int) -> Counter[str]:
        assigned_count = len(range(client_index, request_count, CLIENT_COUNT))
        return run_client(url, client_index, assigned_count, image_size, on_response)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return sum(pool.map(run_assigned_requests, range(CLIENT_COUNT)), Counter())


def run_server(pipe: Connection, openpi: Path | None) -> None:
    if openpi is None:
        server = PolicyServer(EchoPolicy(), ServerConfig(port=0))
        with server.start_listening() as url:
            pipe.send(url)
            server.process_requests(threading.Event())
        return
    sys.path.append(str(openpi / "packages/openpi-client/src"))
    file = openpi / "src/openpi/serving/websocket_policy_server.py"
    spec = importlib.util.spec_from_file_location("openpi_server", file)
    assert spec and spec.loader
    spec.loader.exec_module(openpi_server := importlib.util.module_from_spec(spec))
    policy = SimpleNamespace(
        infer=lambda message: {"actions": EchoPolicy().plan(convert_to_observation(message)).actions}
    )
    listener = socket.create_server(("127.0.0.1", 0))
    serve = openpi_server._server.serve  # openpi cannot report an ephemeral port.
    openpi_server._server.serve = lambda handler, host, port, **options: serve(
        handler, sock=listener, **options
    )
    pipe.send(f"ws://127.0.0.1:{listener.getsockname()[1]}")
    openpi_server.WebsocketPolicyServer(policy).serve_forever()


@contextmanager
def start_server(openpi: Path | None = None) -> Iterator[tuple[str, psutil.Process]]:
    parent_pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=run_server, args=(child_pipe, openpi))
    process.start()
    child_pipe.close()
    try:
        yield parent_pipe.recv(), psutil.Process(process.pid)
    finally:
        process.terminate()
        process.join()


def measure_round_trips(urls: dict[str, str], request_count: int) -> dict[str, dict[str, float]]:
    """Return milliseconds by server. The servers alternate, so that host load affects them equally."""
    data = pack_message(next(generate_requests(0, 224)))
    times: dict[str, list[float]] = {name: [] for name in urls}
    with ExitStack() as stack:
        connections = {name: stack.enter_context(open_connection(url)) for name, url in urls.items()}
        for _ in range(request_count):
            for name, connection in connections.items():
                start = time.perf_counter()
                connection.send(data)
                assert isinstance(connection.recv(60), bytes)
                times[name].append(1000 * (time.perf_counter() - start))
    return {
        name: {
            "median": round(statistics.median(durations), 3),
            "p99": round(np.quantile(durations, 0.99), 3),
        }
        for name, durations in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--openpi", type=Path, help="A checkout of openpi or of ACoT-VLA.")
    options = parser.parse_args()
    with ExitStack() as stack:
        url, server = stack.enter_context(start_server())
        resident_bytes: list[int] = []
        start = time.perf_counter()
        counts = run_load_test(
            url, options.requests, 224, lambda: resident_bytes.append(server.memory_info().rss)
        )
        seconds = time.perf_counter() - start
        urls = {"acot": url}
        if options.openpi:
            urls["openpi"], _ = stack.enter_context(start_server(options.openpi))
        result = {name: counts[name] for name in ("correct", "rejected", "incorrect")} | {
            "requests_per_second": round(options.requests / seconds),
            "peak_mb_by_decile": [
                round(part.max() / MEGABYTE, 1) for part in np.array_split(resident_bytes, 10)
            ],
            "round_trip_ms": measure_round_trips(urls, max(10, options.requests // 10)),
        }
    print(json.dumps(result))
    sys.exit(bool(counts["incorrect"]))


if __name__ == "__main__":
    main()
