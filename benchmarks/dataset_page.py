"""The size, load time and sort time of `acot data view`'s table: python -m benchmarks.dataset_page DATASET

The dataset's first episode is repeated, with three cameras. The time of the audit is not included.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from acot.data.dataset import open_dataset
from acot.data.inspection import inspect_dataset
from acot.viz.dataset_viewer import MAX_THUMBNAIL_BYTES, encode_thumbnail, write_table_page
from tests.viz.browser import launch_chromium

SORT_SCRIPT = """(button) => {
  const start = performance.now();
  button.click();
  document.body.offsetHeight; // Forces the layout
  return performance.now() - start;
}"""


def measure_table(path: str, file: Path) -> None:
    dataset, rng = open_dataset(path)[:1], np.random.default_rng(0)
    images: list[np.ndarray] = []
    result, _ = inspect_dataset(dataset, on_thumbnails=lambda _, cameras: images.extend(cameras.values()))
    first_row, first_metadata = result.episode_table[0], dataset.episode_metadata[0]
    with launch_chromium() as browser:
        page = browser.new_page()
        page.set_content("<button>Loads the fonts before the first measurement</button>")
        for count in (1000, 10_000):
            rows = [
                replace(first_row, index=index, name=f"episode {index}", instruction=f"task {task_id}")
                for index, task_id in enumerate(rng.integers(count, size=count))
            ]
            dataset.source_indices = list(range(count))
            dataset.episode_metadata = dataset.source.episode_metadata = [
                replace(first_metadata, name=row.name, episode_id=row.index) for row in rows
            ]
            thumbnail = encode_thumbnail(images[:1] * 3, MAX_THUMBNAIL_BYTES // count)
            thumbnails = dict.fromkeys(range(count), thumbnail)
            write_table_page(dataset, replace(result, episode_table=rows), thumbnails, file, ["acot"])
            page.goto(file.as_uri())
            load_ms = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
            sort_ms = page.locator("th.instruction button").evaluate(SORT_SCRIPT)
            megabytes = file.stat().st_size / 1e6
            print(f"{count:,} episodes: {megabytes:.1f} MB, load {load_ms:.0f} ms, sort {sort_ms:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        measure_table(sys.argv[1], Path(directory) / "dataset.html")
