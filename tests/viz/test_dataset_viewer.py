import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import tomli
from PIL import Image

from acot.data.dataset import open_dataset
from acot.viz import dataset_viewer
from tests.viz.trace_builders import write_dataset


def read_document(file):
    return json.loads(re.search(r'application/json">(.*)</script>', Path(file).read_text("utf-8"))[1])


def test_each_selector_excludes_exactly_its_episode(cli, tmp_path):
    names = ["a/episode_1.h5", "b/episode_1.h5", " a/episode_2.h5", 'a/"<抓\x7f.h5', "a/c\\episode_3.h5"]
    directory = write_dataset(tmp_path / "data", names)
    assert cli("data", "view", directory, "--json").json()["episodes"] == len(names)
    for row in read_document("dataset.html")["episodes"]:
        assert open_dataset(directory, tomli.loads(f"exclude = [{row['selector']}]")).excluded_names == [
            row["name"]
        ]


def test_view_reports_problems_and_limits(cli, tmp_path, monkeypatch):
    directory = write_dataset(tmp_path / "data", ["episode_0.h5", "episode_1.h5"], nan_frame=7)
    problems = cli("data", "view", directory, "--episode", "0", "--json").json()["problems"]
    assert ("error", 7) in [(problem["severity"], problem["frame"]) for problem in problems]
    assert read_document("episode.html")["problems"] == problems
    assert "must end in .html" in cli("data", "view", directory, "-o", "a.png").err
    assert "has no episode" in cli("data", "view", directory, "--episode", "9").err
    monkeypatch.setattr(dataset_viewer, "MAX_TABLE_EPISODES", 1)
    assert "the limit for a page is 1" in cli("data", "view", directory).err


def test_thumbnail_shrinks_to_byte_limit():
    images = list(np.random.default_rng(0).integers(0, 256, (3, 72, 96, 3), np.uint8))
    large, small = (base64.b64decode(dataset_viewer.encode_thumbnail(images, size)) for size in (10**6, 1200))
    assert Image.open(io.BytesIO(large)).size == (255, 64) and len(small) <= 1200
