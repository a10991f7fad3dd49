import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.interop.sources import write_statistics
from tests.pretrained import load_acot_tree, train_toy_tokenizer, write_orbax, write_toy_pi05

PAGE_SIZE = 3


class FakeGcsServer(HTTPServer):
    """The read-only subset of Google Cloud Storage's JSON API, on the loopback interface."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), GcsRequestHandler)
        self.objects = {}  # Content by "bucket/name"
        self.downloads = []  # The key and the start offset of each download
        self.status = 200
        self.remaining_bytes = 2**40  # Responses are truncated once this many bytes have been sent.
        self.max_response_bytes = 2**40
        self.supports_ranges = True
        self.corrupt_content = bytes  # Applied to an object's content before it is sent

    def upload_directory(self, directory, prefix):
        for file in filter(lambda path: path.is_file(), directory.rglob("*")):
            self.objects[f"{prefix}/{file.relative_to(directory).as_posix()}"] = file.read_bytes()

    def describe_object(self, key):
        digest = hashlib.md5(self.objects[key]).digest()
        return {
            "name": key.partition("/")[2],
            "size": str(len(self.objects[key])),
            "generation": str(int.from_bytes(digest[:4], "big")),
            "md5Hash": base64.b64encode(digest).decode(),
        }


class GcsRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        bucket, _, *name = url.path.removeprefix("/storage/v1/b/").split("/")
        key = f"{bucket}/{unquote(name[0]) if name else query['prefix']}"
        if server.status != 200 or (name and (len(name) > 1 or key not in server.objects)):
            self.send_error(404 if server.status == 200 else server.status)
        elif not name:
            keys = sorted(object_key for object_key in server.objects if object_key.startswith(key))
            start = int(query.get("pageToken", 0))
            stop = start + PAGE_SIZE
            page = {"items": list(map(server.describe_object, keys[start:stop]))} if keys else {}
            self.send_body(json.dumps(page | ({"nextPageToken": str(stop)} if keys[stop:] else {})).encode())
        elif query.get("alt") != "media":
            self.send_body(json.dumps(server.describe_object(key)).encode())
        else:
            offset = (
                int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if server.supports_ranges else 0
            )
            body = server.corrupt_content(server.objects[key])[offset:]
            byte_count = min(len(body), server.remaining_bytes, server.max_response_bytes)
            server.remaining_bytes -= byte_count
            server.downloads.append((key, offset))
            self.send_body(body, 206 if server.supports_ranges else 200, byte_count)

    def send_body(self, body, status=200, byte_count=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:byte_count])

    def log_message(self, *_):
        pass


@pytest.fixture
def storage(monkeypatch, tmp_path_factory):
    with FakeGcsServer() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("ACOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def acot_vla(tmp_path_factory):
    """An Orbax checkpoint as ACoT-VLA's LIBERO training saves it, with bfloat16 frozen weights. Read-only."""
    tree = {
        path: array.bfloat16() if "/llm/" in path and "_1" not in path and "_2" not in path else array
        for path, array in load_acot_tree().items()
    }
    directory = write_orbax(tmp_path_factory.mktemp("acot_vla"), tree, leaf=["value"])
    write_statistics(directory / "assets", padded=True)
    (directory / "tokenizer.model").write_bytes(train_toy_tokenizer())
    return directory


@pytest.fixture
def pi05(tmp_path):
    """A checkpoint as openpi's PyTorch training saves it, for 28-pixel images."""
    write_statistics(tmp_path / "pi05/assets/owner/libero")
    return write_toy_pi05(tmp_path / "pi05", image_size=28)
