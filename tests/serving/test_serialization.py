import contextlib

import msgpack
import numpy as np
import pytest

from acot.errors import AcotError
from acot.serving.config import ServerConfig
from acot.serving.messages import PolicyDescription, decode_options
from acot.serving.observations import decode_observation
from acot.serving.serialization import pack_message, unpack_message
from tests.serving.peers import (
    FakePolicy,
    decode_message,
    encode_message,
    make_embodiment,
    make_message,
    make_observation,
)


def pack_tagged_array(**changes):
    fields = {"__ndarray__": True, "data": bytes(8), "dtype": "<f4", "shape": [2]} | changes
    return msgpack.packb({"a": {key.encode(): value for key, value in fields.items()}})


def test_pack_message_matches_openpi_encoding():
    assert pack_message({}) == b"\x80"
    assert pack_message({"a": np.array([1, 2], np.uint8)}) == (
        b"\x81\xa1a\x84\xc4\x0b__ndarray__\xc3\xc4\x04data\xc4\x02\x01\x02"
        b"\xc4\x05dtype\xa3|u1\xc4\x05shape\x91\x02"
    )
    assert unpack_message(encode_message({"a": np.float32(1.5), "b": np.True_})) == {"a": 1.5, "b": True}


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "f2", ">f8", "?"])
def test_pack_message_round_trips_any_memory_layout(dtype):
    values = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for original in (values, values.T, values[:, ::-1], values[:0], values[0, 0, 0, ...]):
        for decoded in (
            decode_message(pack_message({"a": original}))["a"],
            unpack_message(encode_message({"a": original}))["a"],
        ):
            np.testing.assert_array_equal(decoded, original, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"\xc1", b"\x90", b"\x80\x80", b"\x81\x01\x01", b"\x81\x90\x01", b"\x81\xa1\xff\x01"),
        b"\xdd\xff\xff\xff\xff",
        b"\x81\xa1a" * 20 + b"\x00",
        b"\x81\xa1a" * 5000 + b"\x00",
        msgpack.packb({"a": [[[]] * 1000] * 1000}),
        *(
            pack_tagged_array(dtype=dtype)
            for dtype in ("O", "|O8", "V8", "<c8", "f4,f4", "<f16", "<M8[s]", None, ["<f4"])
        ),
        *(
            pack_tagged_array(shape=shape)
            for shape in ([3], [-2], [-1, -2], [2.0], [True, 2], 2, [2] + [1] * 70)
        ),
        pack_tagged_array(shape=[0, 2**63, 2**63], data=b""),
        pack_tagged_array(data="12345678"),
    ],
    ids=lambda data: data[-12:].hex(),
)
def test_unpack_message_rejects_invalid_bytes(data):
    with pytest.raises(AcotError):
        unpack_message(data)


def test_decode_request_raises_only_acot_error_when_fuzzed():
    rng, config = np.random.default_rng(0), ServerConfig()
    description = PolicyDescription(embodiment=make_embodiment())
    previous = vars(FakePolicy(action_horizon=2, reference_horizon=2).plan(make_observation()))
    images = {camera: np.zeros((3, 2, 2), np.float32) for camera in ("front", "wrist")}
    valid_data = encode_message(
        make_message(images=images, acot={"seed": 1, "previous": previous, "reference": np.ones((1, 7))})
    )
    accepted_count = 0
    for _ in range(3000):
        data = np.frombuffer(valid_data, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        with contextlib.suppress(AcotError), np.errstate(invalid="ignore"):
            fields = unpack_message(data.tobytes())
            observation = decode_observation(fields, description, config)
            request = decode_options(fields.get("acot", {}), observation, 0, 7)
            assert np.isfinite(request.observation.state).all()
            accepted_count += 1
    assert 100 < accepted_count < 2900
