import base64
import io
import json
import re

import av
import numpy as np
import pytest

from acot.viz import frame_buffers, page
from acot.viz.frame_buffers import VideoBuffer
from tests.viz.trace_builders import (
    fill_buffer,
    make_joint_embodiment,
    make_plans,
    make_sine_episode,
    make_trace,
)


def test_page_size_limits_sum_to_under_25_megabytes():
    assert 4 / 3 * frame_buffers.MAX_VIDEO_BYTES + page.MAX_ARRAY_BYTES < 24e6


def test_video_buffer_limits_size_of_pure_noise():
    frame_count, rng = 60, np.random.default_rng(0)
    max_bytes = frame_buffers.MAX_VIDEO_BYTES * frame_count // frame_buffers.MAX_VIDEO_FRAMES
    video_buffer = VideoBuffer(frame_count, max_bytes)
    for frame in video_buffer.frames:
        video_buffer.add(
            frame, dict(zip("abc", rng.integers(0, 256, (3, 240, 320, 3), np.uint8), strict=True))
        )
    video = video_buffer.finish_video()
    assert len(video) <= max_bytes
    with av.open(io.BytesIO(video)) as container:
        assert container.streams.video[0].frames == frame_count


@pytest.mark.parametrize(("frame_count", "stride"), [(1, 1), (3000, 1), (3001, 2), (20_000, 7)])
def test_video_buffer_subsamples_long_episode(frame_count, stride):
    assert VideoBuffer(frame_count).frames == range(0, frame_count, stride)


def test_page_subsamples_plans_but_keeps_worst(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_ARRAY_BYTES", 500_000)
    embodiment = make_joint_embodiment(32)
    episode = make_sine_episode(embodiment, 1000)
    trace = make_trace(embodiment, episode, make_plans(episode, noise=0.02))
    page.write_page(trace, fill_buffer(VideoBuffer(1000), embodiment), tmp_path / "page.html")
    text = re.search(r'id="trace"[^>]*>(.*)</script>', (tmp_path / "page.html").read_text("utf-8"))[1]
    assert 400_000 < len(text) < 600_000
    document = json.loads(text)
    assert set(trace.worst_plan_indices) < set(document["embeddedPlans"]) and len(document["scores"]) == 200
    assert "one plan in 7" in document["notes"][0]

    array = document["references"]["samples"]
    quantized = np.frombuffer(base64.b64decode(array["quantized"]), "<u2").reshape(array["shape"])
    assert (
        np.abs(
            array["offset"] + array["scale"] * quantized - trace.references.samples[document["embeddedPlans"]]
        ).max()
        < 2e-5
    )
