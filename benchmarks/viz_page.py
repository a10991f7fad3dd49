"""Measure a viz-ref page's size, its build time, and its redraw and seek times in headless Chromium.

Usage: python -m benchmarks.viz_page [--frames 3000] [--video FILE.mp4] [--keep page.html]

The episode has two Piper arms at 30 Hz, three 640 x 480 cameras, and a plan of 8 samples every 5 frames. The
plans are synthetic, so the build time excludes inference and dataset reading. The images are FILE's frames,
looped forward and backward, or else a moving pattern. Sensor noise is added to either.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image

from acot.viz.frame_buffers import VideoBuffer
from acot.viz.page import write_page
from tests.viz.browser import launch_chromium
from tests.viz.trace_builders import make_piper_embodiment, make_plans, make_sine_episode, make_trace

HEIGHT, WIDTH, SCENE_COUNT, NOISE_IMAGE_COUNT = 480, 640, 100, 7
# Reading a pixel forces the browser to execute its queued drawing commands.
REDRAW_SCRIPT = """(isFullEpisode) => range(100).map((index) => {
  const start = performance.now();
  Object.assign(view, { isFullEpisode, frame: (index * 37) % (lastFrame + 1) });
  redraw();
  for (const { plot } of panels) if (plot) probe.drawImage(plot.canvas, 0, 0, 1, 1);
  probe.getImageData(0, 0, 1, 1);
  return performance.now() - start;
})"""
SEEK_SCRIPT = """async () => {
  const times = [];
  for (const index of range(41)) {
    const start = performance.now();
    seekToFrame((index * 37 + 1) % (lastFrame + 1));
    redraw();
    const expected = view.frame - (view.frame % trace.video.stride);
    while (getElement("cameras").dataset.frame != expected) {
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
    times.push(performance.now() - start);
  }
  return times.slice(1);
}"""


def create_image_source(video: Path | None, noise_std: float) -> Callable[[int], np.ndarray]:
    rng = np.random.default_rng(0)
    if video:
        with av.open(str(video)) as container:
            frames = islice(container.decode(video=0), SCENE_COUNT)
            scenes = [frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24") for frame in frames]
    else:
        pattern = Image.fromarray(rng.integers(0, 256, (60, 160, 3), np.uint8)).resize((2 * WIDTH, HEIGHT))
        scenes = [np.asarray(pattern)[:, 5 * shift :][:, :WIDTH] for shift in range(SCENE_COUNT)]
    noise_images = rng.normal(0, noise_std, (NOISE_IMAGE_COUNT, HEIGHT, WIDTH, 3)).astype(np.int16)

    def render_image(frame: int) -> np.ndarray:
        scene = scenes[abs(frame % (2 * len(scenes) - 2) - len(scenes) + 1)]
        return (scene + noise_images[frame % NOISE_IMAGE_COUNT]).clip(0, 255).astype(np.uint8)

    return render_image


def time_page_build(file: Path, frame_count: int, render_image: Callable[[int], np.ndarray]) -> float:
    embodiment = make_piper_embodiment(2, cameras=("high", "left_wrist", "right_wrist"), fps=30)
    episode = make_sine_episode(embodiment, frame_count)
    plans, video_buffer, seconds = make_plans(episode, noise=0.04), VideoBuffer(frame_count), 0.0
    for frame in video_buffer.frames:
        images = {name: render_image(frame + 45 * camera) for camera, name in enumerate(embodiment.cameras)}
        start = time.perf_counter()
        video_buffer.add(frame, images)
        seconds += time.perf_counter() - start
    start = time.perf_counter()
    write_page(make_trace(embodiment, episode, plans), video_buffer, file)
    return seconds + time.perf_counter() - start


def time_browser(file: Path) -> dict[str, float]:
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        start = time.perf_counter()
        page.goto(file.absolute().as_uri())
        page.wait_for_selector("#cameras[data-frame]")
        open_seconds = time.perf_counter() - start
        page.evaluate("window.probe = createElement('canvas').getContext('2d')")
        return {
            "open_s": open_seconds,
            "redraw_median_ms": statistics.median(page.evaluate(REDRAW_SCRIPT, False)),
            "full_episode_redraw_median_ms": statistics.median(page.evaluate(REDRAW_SCRIPT, True)),
            "seek_median_ms": statistics.median(page.evaluate(f"view.isFullEpisode = false, {SEEK_SCRIPT}")),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=3000)
    parser.add_argument("--video", type=Path)
    parser.add_argument("--noise", type=float, default=8, help="Standard deviation, in uint8 levels")
    parser.add_argument("--keep", type=Path, help="Write the page to this path instead of a temporary file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        file = options.keep or Path(directory) / "page.html"
        render_image = create_image_source(options.video, options.noise)
        metrics = {"build_s": time_page_build(file, options.frames, render_image)}
        metrics["megabytes"] = file.stat().st_size / 1e6
        metrics["peak_megabytes_on_linux"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        metrics |= time_browser(file)
    print(json.dumps({key: round(value, 2) for key, value in metrics.items()}, indent=2))


if __name__ == "__main__":
    main()
