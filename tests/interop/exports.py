"""Small random checkpoints to export, and a fake Hugging Face Hub on the loopback interface."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import ThreadingHTTPServer

import numpy as np
import torch

from acot.checkpoints.manifest import MODEL_KIND, Manifest, write_manifest
from acot.checkpoints.tensor_io import build_meta_network, write_tensors
from acot.codec.codec import Codec
from acot.codec.statistics import Statistics
from acot.codec.tokenizer import WordTokenizer
from acot.config import ModelConfig
from acot.types import Observation, Request
from tests.data.builders import ARM
from tests.utils.test_hub import FakeHubHandler, compute_sha1

SMALL_MODEL = {"image_size": 16, "depth": 3, "heads": 4, "kv_heads": 2, "head_dim": 4, "vision_width": 8}
SMALL_MODEL |= {
    f"{component}_{size}": 32 for component in ("language", "ear", "head") for size in ("width", "mlp")
}
WORD_TOKENIZER = WordTokenizer(("pick", "the", "cube"))


def make_small_codec(tokenizer=WORD_TOKENIZER, embodiment=ARM, **model_config):
    def make_statistics(width):
        return Statistics(*((value,) * width for value in (0.1, 0.5, -2, -1, 1, 2)))

    action_statistics = make_statistics(embodiment.action_dim)
    statistics = {
        "state": make_statistics(embodiment.state_dim),
        "actions": action_statistics,
        "reference": action_statistics,
    }
    return Codec(
        ModelConfig(**SMALL_MODEL | model_config), embodiment, {0: 1}, "mean_std", statistics, tokenizer
    )


def write_random_checkpoint(directory, codec, modify_weights=lambda weights: None, **manifest):
    """All weights are random, even those that are initialized to 0 or 1, so that each affects the plan."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(parameter.shape, generator=generator) * (parameter[0].numel() + 8) ** -0.5
        for name, parameter in build_meta_network(codec).named_parameters()
    }
    modify_weights(weights)
    directory.mkdir(parents=True)
    write_manifest(
        directory, Manifest(codec=codec, **manifest), write_tensors(directory, MODEL_KIND, weights.items())
    )
    return directory


def make_random_requests(policy, seed):
    """Return one to five requests, with random sample counts, references and previous plans."""
    rng, embodiment, model_config = np.random.default_rng(seed), policy.embodiment, policy.codec.model
    statistics, requests = policy.codec.statistics["state"], []
    words = getattr(policy.codec.tokenizer, "words", ("pick", "it", "up"))
    for _ in range(1 + seed % 5):
        images = {name: rng.integers(0, 256, (12, 20, 3), np.uint8) for name in embodiment.cameras}
        instruction = " ".join(rng.choice(words, 1 + (seed and rng.integers(9))))
        observation = Observation(images, rng.uniform(statistics.min, statistics.max), instruction)
        request = Request(observation, int(rng.integers(99)), 1 + (seed and int(rng.integers(3))))
        previous = policy.plan(observation, seed=100)
        if rng.random() < 0.5:
            request = replace(request, reference=previous.reference)
        if rng.random() < 0.5:
            delay = int(rng.integers(model_config.action_horizon))
            request = replace(request, previous=previous, executed=int(rng.integers(4)), delay=delay)
        requests.append(request)
    return requests


class ModelHubHandler(FakeHubHandler):
    """Serves `server.repositories` (dicts of `private` and `files`), with 403 for `server.failing_path`."""

    def do_GET(self):
        match = re.match(r"(?:/api/models)?/(me/\w+)(?:/(revision|tree|resolve)/\w+/?([^?]*))?", self.path)
        if self.path == "/api/whoami-v2":
            return self.send_json(
                200 if self.headers["Authorization"] == "Bearer hf_mock" else 401, name="me"
            )
        if not match or match[1] not in self.server.repositories:
            return self.send_body(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        files = self.server.repositories[match[1]]["files"]
        return self.serve_repository(match[2], match[3], compute_sha1(repr(files).encode()), files)

    do_HEAD = do_GET

    def do_POST(self):
        payloads = [
            json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        ]
        repositories, address = self.server.repositories, f"http://{self.headers['Host']}/me/arm"
        if self.server.failing_path and self.server.failing_path in self.path:
            return self.send_json(403, error="No storage is left")
        if self.path == "/api/repos/create":
            is_private = payloads[0].get("private") or payloads[0].get("visibility") == "private"
            repositories["{organization}/{name}".format_map(payloads[0])] = {
                "private": is_private,
                "files": {},
            }
        elif self.path == "/api/repos/delete":
            del repositories["{organization}/{name}".format_map(payloads[0])]
        elif "/preupload/" in self.path:
            upload_options = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_json(
                200, files=[{"path": file["path"]} | upload_options for file in payloads[0]["files"]]
            )
        elif "/commit/" in self.path:
            files = [line["value"] for line in payloads if line["key"] == "file"]
            repositories["me/arm"]["files"] = {
                file["path"]: base64.b64decode(file["content"]) for file in files
            }
        return self.send_json(200, url=address, commitUrl=f"{address}/commit/0", commitOid="0")

    do_DELETE = do_POST

    def send_json(self, status, **content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


@contextmanager
def run_model_hub():
    server = ThreadingHTTPServer(("127.0.0.1", 0), ModelHubHandler)
    server.repositories, server.fetched_files, server.failing_path = {}, [], None
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
