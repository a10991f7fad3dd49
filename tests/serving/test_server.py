import gc
import http.client
import logging
import os
import shutil
import signal
import socket
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import acot
from acot.errors import AcotError
from acot.serving.config import ServerConfig, create_tls_context
from acot_cli import serve
from benchmarks.serve_load import EchoPolicy, run_load_test
from tests.serving.peers import (
    TIMEOUT_SECONDS,
    FakePolicy,
    connect_stock_client,
    make_message,
    make_observation,
    run_server,
    wait_until,
)


def get_health(url):
    with closing(
        http.client.HTTPConnection(url.removeprefix("ws://"), timeout=TIMEOUT_SECONDS)
    ) as connection:
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        return response.status, response.read()


def get_handshake_status(url, **options):
    try:
        with connect_stock_client(url, **options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


def enqueue_blocked_requests(server, stack, requests):
    """Return one client per request. The first request blocks the policy, and the rest are queued."""
    policy, clients = server.batcher.policy, []
    policy.can_plan.clear()
    for request in requests:
        clients.append(stack.enter_context(connect_stock_client(server.url)))
        clients[-1].send(request)
        wait_until(lambda: policy.batches and len(server.batcher.pending_jobs) == len(clients) - 1)
    return clients


def test_server_reply_has_openpi_keys():
    with run_server(FakePolicy()) as server, connect_stock_client(server.url) as client:
        first, second = client.request_actions(make_message(3.0)), client.request_actions(make_message())
    assert set(first) == {"actions", "coarse_actions", "policy_timing", "server_timing"}
    assert (first["actions"].shape, first["coarse_actions"].shape) == ((10, 7), (15, 7))
    assert first["actions"][0, 0] == 3
    assert set(first["server_timing"]) == {"infer_ms"}
    assert set(second["server_timing"]) == {"infer_ms", "prev_total_ms"}


def test_server_sends_short_reference_as_list():
    with run_server(FakePolicy(action_horizon=30)) as server, connect_stock_client(server.url) as client:
        reply = client.request_actions(make_message())
    assert [len(value) for value in reply.values() if isinstance(value, np.ndarray)] == [30]
    assert np.shape(reply["coarse_actions"]) == (15, 7)


def test_server_seeds_noise_per_connection():
    with (
        run_server(FakePolicy()) as server,
        connect_stock_client(server.url) as client_a,
        connect_stock_client(server.url) as client_b,
    ):
        chunks = [
            client.request_actions(make_message())["actions"]
            for client in (client_a, client_a, client_b, client_a, client_b)
        ]
    assert not np.array_equal(chunks[0], chunks[1])
    np.testing.assert_array_equal([chunks[2], chunks[4]], chunks[:2])


def test_server_reports_invalid_request_and_keeps_connection(caplog):
    caplog.set_level(logging.INFO, "acot")
    invalid_requests = {
        "binary": "hello",
        "not msgpack": b"\xc1",
        "needs either": {},
        "finite": make_message(np.inf),
        "array of numbers": make_message(state=["a" * 2**22] + [""] * 2000),
        "must be text": make_message(prompt="a" * 10_001),
        "from 1 to 64": make_message(acot={"samples": 65}),
        "non-negative integer": make_message(acot={"seed": -1}),
        "keys from": make_message(acot={"sample": 2}),
        "action_samples": make_message(acot={"previous": {}}),
        "1 to 8 requests": {"acot_batch": [make_message()] * 9},
        "The plan contains NaN": make_message(prompt="nan"),
        "The policy failed": make_message(prompt="crash"),
        "\\x1b[2J": make_message(images={"\x1b[2J": 1}),
    }
    with run_server(FakePolicy()) as server, connect_stock_client(server.url) as client:
        for cause, request in invalid_requests.items():
            reply = client.request_actions(request)
            assert isinstance(reply, str) and cause in reply and "secret" not in reply
            assert client.request_actions(make_message(2.0))["actions"][0, 0] == 2
    assert any("RuntimeError: a secret" in line for line in caplog.messages)
    assert all(line.isprintable() for line in caplog.messages)


def test_batcher_batches_pending_requests_and_isolates_failure():
    requests = [make_message(float(index), prompt="crash" if index == 3 else "go") for index in range(6)]
    with run_server(policy := FakePolicy(), max_batch=4) as server, ExitStack() as stack:
        clients = enqueue_blocked_requests(server, stack, requests)
        assert get_health(server.url) == (200, b"OK\n")
        policy.can_plan.set()
        replies = [client.receive_reply() for client in clients]
    assert "failed" in replies.pop(3)
    assert [reply["actions"][0, 0] for reply in replies] == [0, 1, 2, 4, 5]
    assert [len(batch) for batch in policy.batches] == [1, 4, 2, 2, 1, 1, 1]


def test_batcher_limits_samples_per_batch():
    with run_server(policy := FakePolicy(), max_samples=8) as server, ExitStack() as stack:
        clients = enqueue_blocked_requests(
            server, stack, [make_message(acot={"samples": count}) for count in (1, 4, 4, 5, 4)]
        )
        policy.can_plan.set()
        assert len(clients[-1].receive_reply()["acot"]["action_samples"]) == 4
    assert [[request.samples for request in batch] for batch in policy.batches] == [[1], [4, 4], [5], [4]]


def test_batcher_bounds_queue_and_cancels_disconnected_client():
    with run_server(policy := FakePolicy(), max_queue=2) as server, ExitStack() as stack:
        clients = enqueue_blocked_requests(
            server, stack, [make_message(0.0), make_message(1.0), make_message(2.0)]
        )
        new_client = stack.enter_context(connect_stock_client(server.url))
        assert "busy" in new_client.request_actions(make_message(3.0))
        for client in clients[:2]:
            client.connection.close()
        wait_until(lambda: len(server.batcher.pending_jobs) == 1)
        policy.can_plan.set()
        assert new_client.request_actions(make_message(4.0))["actions"][0, 0] == 4
    assert [request.observation.state[0] for batch in policy.batches for request in batch] == [0, 2, 4]


def test_server_limits_connections_and_message_size():
    with run_server(FakePolicy(), max_connections=1, max_message_mb=1) as server:
        with connect_stock_client(server.url) as client:
            assert (get_handshake_status(server.url), get_health(server.url)[0]) == (503, 200)
            with pytest.raises(ConnectionClosed):
                client.request_actions(bytes(2**20 + 1))
        wait_until(lambda: get_handshake_status(server.url) == 101)


def test_server_limits_pending_handshakes_and_aborts_them_on_shutdown(monkeypatch):
    monkeypatch.setattr("acot.serving.server.MAX_PENDING_HANDSHAKES", 1)
    monkeypatch.setattr("acot.serving.server.SHUTDOWN_TIMEOUT_SECONDS", 0.05)
    with ExitStack() as stack:
        with run_server(FakePolicy()) as server:
            address = "127.0.0.1", int(server.url.rpartition(":")[2])
            first, second = (
                stack.enter_context(socket.create_connection(address, TIMEOUT_SECONDS)) for _ in "12"
            )
            assert second.recv(1) == b""
        assert first.recv(1) == b""


def test_server_checks_api_key_and_rejects_browser_origin():
    valid_headers = [("Authorization", "Api-Key sesame")]
    invalid_headers = [
        [],
        *([("Authorization", text)] for text in ("sesame", "Api-Key sesam", "Api-Key sésame")),
        valid_headers * 2,
    ]
    with run_server(FakePolicy(), api_key="sesame") as server:
        statuses = [
            get_handshake_status(server.url, additional_headers=headers) for headers in invalid_headers
        ]
        assert statuses == [401] * 5
        assert get_handshake_status(server.url, additional_headers=valid_headers) == 101
        assert get_handshake_status(server.url, additional_headers=valid_headers, origin="null") == 403
        assert get_health(server.url)[0] == 200
    with run_server(FakePolicy()) as server:
        assert get_handshake_status(server.url, origin=server.url.replace("ws", "http")) == 403


def test_server_config_requires_api_key_outside_loopback():
    assert ServerConfig().host == "127.0.0.1"
    for host in ("localhost", "::1", "127.0.0.2"):
        assert ServerConfig(host).api_key is None
    for host in ("0.0.0.0", "", "::", "0", "192.0.2.1", "127.0.0.1.example", "localhost.example"):
        with pytest.raises(AcotError, match="ACOT_API_KEY"):
            ServerConfig(host, api_key="")
        assert "sesame" not in repr(ServerConfig(host, api_key="sesame"))


def test_server_reports_port_in_use():
    with (
        run_server(FakePolicy()) as server,
        pytest.raises(AcotError, match="another --port"),
        ExitStack() as stack,
    ):
        stack.enter_context(run_server(FakePolicy(), port=int(server.url.rpartition(":")[2])))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_server_supports_tls(tmp_path):
    certificate, key = tmp_path / "a+b.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with run_server(FakePolicy(), tls=create_tls_context(certificate, key)) as server:
        assert acot.load(f"{server.url}?ca={certificate}").plan(make_observation(2.0)).actions[0, 0] == 2
        for url, cause in [
            (server.url, r"not trusted.*\?ca="),
            (f"{server.url}?ca={key}", "no certificate"),
            (server.url.replace("wss", "ws"), r"scheme \(ws:// or wss://\)"),
        ]:
            with pytest.raises(AcotError, match=cause):
                acot.load(url)
    for files in [(certificate, None), (key, certificate), (None, key), (tmp_path / "none", key)]:
        with pytest.raises(AcotError):
            create_tls_context(*files)


def test_server_answers_concurrent_clients_without_leaking_memory():
    """A leaked request would retain 9 kB."""
    with run_server(EchoPolicy()) as server:
        run_load_test(server.url, 80, 32)
        tracemalloc.start()
        try:
            counts = run_load_test(server.url, 400, 32)
            wait_until(lambda: not server._connections)
            gc.collect()
            retained_bytes = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert counts == {"correct": 360, "rejected": 40}
    assert retained_bytes < 400 * 500


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_serve_command_stops_on_signal(cli, trained_run, monkeypatch, signal_number, exit_code):
    def request_and_signal(url):
        with ExitStack() as stack:
            try:
                client = stack.enter_context(connect_stock_client(url))
                reply = client.request_actions(make_message(prompt=None))
            finally:
                os.kill(os.getpid(), signal_number)
            with pytest.raises(ConnectionClosed, match="going away"):
                client.receive_reply()
        return reply

    with ThreadPoolExecutor() as pool:
        futures = []
        monkeypatch.setattr(
            serve,
            "print_result",
            lambda summary, *_: futures.append(pool.submit(request_and_signal, summary["url"])),
        )
        result = cli("serve", trained_run, "--port", 0, "--instruction", "pick")
    assert (futures[0].result()["actions"].shape, result.code) == ((10, 7), exit_code)
    assert result.err.startswith("Warming up.") and result.err.endswith("Stopped.\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--camera", "front"], "unique names"),
        (["--camera", "front=a", "--camera", "wrist=a"], "unique names"),
        (["--camera", "frnt=a"], "Did you mean 'front'"),
        (["--instruction", "xyzzy"], "No word of the instruction"),
        (["--tls-cert", "none.pem"], "no such file"),
    ],
)
def test_serve_command_rejects_invalid_options(cli, trained_run, options, cause):
    result = cli("serve", trained_run, "--port", 0, *options)
    assert result.code == 1 and cause in result.err
