"""The HTML page in headless Chromium, driven by keyboard and mouse events."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from acot.data.formats.format_defaults import create_dimensions
from acot.types import Dimension
from acot.viz import frame_buffers
from acot.viz.frame_buffers import VideoBuffer
from acot.viz.page import write_page
from tests.viz.browser import CHROMIUM, capture_canvas, launch_chromium, wait_for_repaint
from tests.viz.trace_builders import (
    execute_with_delay,
    fill_buffer,
    get_frame_color,
    make_embodiment,
    make_joint_embodiment,
    make_piper_embodiment,
    make_plans,
    make_sine_episode,
    make_trace,
)

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
expect.set_options(timeout=60_000)  # In milliseconds, to tolerate a loaded machine
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser_page():
    with launch_chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def open_trace(browser_page, tmp_path):
    """Open a trace's page. A script error, a CSP violation or a network request fails the test."""
    errors, file = [], tmp_path / "page.html"
    listeners = {
        "pageerror": lambda error: errors.append(error.stack),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "request": lambda request: (
            request.url.startswith((file.as_uri(), "blob:")) or errors.append(request.url)
        ),
    }
    for event, listener in listeners.items():
        browser_page.on(event, listener)

    def open_page(trace, viewport=LAPTOP):
        write_page(trace, fill_buffer(VideoBuffer(len(trace.episode)), trace.embodiment), file)
        browser_page.set_viewport_size(viewport)
        browser_page.goto(file.as_uri())
        wait_for_repaint(browser_page)
        return browser_page

    yield open_page
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert errors == []


def assert_displayed_frame(page, frame):
    expect(page.locator("#cameras")).to_have_attribute("data-frame", str(frame))
    read_pixels_script = (
        "(canvases) => canvases.map("
        "(canvas) => [...canvas.getContext('2d').getImageData(20, 20, 1, 1).data].slice(0, 3))"
    )
    colors = page.locator("#cameras canvas").evaluate_all(read_pixels_script)
    assert (
        np.abs(np.subtract(colors, [get_frame_color(frame, camera) for camera in range(len(colors))])).max()
        < 10
    )


@pytest.fixture(scope="module")
def rollout_trace():
    """Two arms and four cameras, plans that arrive two steps late, and a wrong reference at frame 60."""
    embodiment = make_piper_embodiment(2, cameras="abcd")
    episode = make_sine_episode(embodiment, 100, instructions=["fold it"] * 50 + ["stow it"] * 50)
    plans = make_plans(episode, noise=0.01)
    plans[60].reference_samples[..., 0] += 1
    episode = execute_with_delay(episode, plans, 2)
    episode.action[80, 0] += 0.01  # Simulates a command that a safety guard modified
    scores = make_trace(embodiment, episode, plans).scores
    return make_trace(embodiment, episode, plans, threshold=1.5 * scores[:12].max(), is_recorded=True)


def test_page_controls_update_images_and_charts(open_trace, rollout_trace):
    page = open_trace(rollout_trace)
    assert_displayed_frame(page, 0)
    frames_by_key = {
        "ArrowRight": 1,
        "Shift+ArrowRight": 5,
        "ArrowLeft": 4,
        "w": 60,
        "End": 99,
        "a": 60,
        "Home": 0,
    }
    for key, frame in frames_by_key.items():
        page.keyboard.press(key)
        assert_displayed_frame(page, frame)
    page.locator("#worst button").first.click()
    expect(page.locator("#plan")).to_contain_text("Plan 13 of 20, from 6.0 s")
    expect(page.locator("#plan")).to_contain_text("active after 0.2 s")
    expect(page.locator("h1")).to_have_text("stow it")
    expect(page.locator(".chart .bar span").first).to_contain_text(
        f"{abs(rollout_trace.episode.action[60, 0]):.3f} rad"
    )

    box = page.locator("#timeline").bounding_box()
    page.mouse.click(box["x"] + 58 + (box["width"] - 66) * 33 / 99, box["y"] + 50)
    assert_displayed_frame(page, 33)
    expect(page.locator("#tooltip")).to_contain_text(
        f"Reference error{rollout_trace.references.errors[6]:.2f}"
    )
    page.locator("#slider").fill("96")
    page.keyboard.press("Space")
    assert_displayed_frame(page, 99)
    expect(page.locator("#play")).to_have_attribute("aria-label", "Play")

    box, before = page.locator("#workspace canvas").bounding_box(), capture_canvas(page, "#workspace")
    page.mouse.move(box["x"] + 50, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 150, box["y"] + 80)
    page.mouse.up()
    assert capture_canvas(page, "#workspace") != before
    page.locator("#zoom-reset").click()
    assert capture_canvas(page, "#workspace") == before
    page.keyboard.press("t")
    expect(page.locator("html")).to_have_class("dark")
    page.keyboard.press("?")
    page.locator("#shortcuts button").click()
    expect(page.locator("#shortcuts")).to_be_hidden()


def test_page_draws_reference_at_its_timestamps(open_trace, rollout_trace):
    page = open_trace(rollout_trace)
    page.keyboard.press("1")
    page.keyboard.press("z")
    wait_for_repaint(page)
    find_orange_script = """(canvas) => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      const isOrange = (pixel) =>
        data[4 * pixel] > 230 && data[4 * pixel + 2] < 20 && data[4 * pixel + 3] > 200;
      return range(data.length / 4).filter(isOrange).map((pixel) => pixel % canvas.width);
    }"""
    chart, left = page.locator(".chart canvas").first, page.evaluate("panels[0].left")
    box, columns = chart.bounding_box(), chart.evaluate(find_orange_script)
    pixels_per_frame = (box["width"] - left) / 99
    assert (min(columns), max(columns)) == pytest.approx(
        (left + 60 * pixels_per_frame, left + 88 * pixels_per_frame), abs=3
    )
    page.mouse.move(box["x"] + left + 80 * pixels_per_frame, box["y"] + 20)
    expect(page.locator("#tooltip strong")).to_have_text("left_joint1 at 8.0 s")
    expect(page.locator("#tooltip")).to_contain_text(
        f"Reference{rollout_trace.references.samples[12, 0, 10, 0]:.3f} rad"
    )
    expect(page.locator("#tooltip")).to_contain_text("Executed, modified")
    assert page.evaluate("[modifiedFrames, isModified(80, 1)]") == [[80], 0]


@pytest.mark.parametrize(
    ("embodiment", "frame_count", "plan_options", "hidden"),
    [
        (
            make_joint_embodiment(32, fps=None),
            40,
            {"ear": False},
            {"cameras", "workspace", "legend-reference"},
        ),
        (
            make_piper_embodiment(1, cameras="a"),
            1,
            {"sample_count": 1, "horizon": 1},
            {"legend-sample-range"},
        ),
        (make_embodiment(create_dimensions("dx dy dz", kind="delta"), cameras="abc"), 30, {}, set()),
    ],
)
def test_page_layout_fits_phone_and_laptop(open_trace, embodiment, frame_count, plan_options, hidden):
    episode = make_sine_episode(embodiment, frame_count)
    page = open_trace(make_trace(embodiment, episode, make_plans(episode, noise=0.02, **plan_options)), PHONE)
    page.keyboard.press("End")
    assert {
        name
        for name in ("cameras", "workspace", "legend-reference", "legend-sample-range")
        if page.is_hidden(f"#{name}")
    } == hidden
    expect(page.locator("#clock")).to_contain_text(
        f"{(frame_count - 1) / 10} s" if embodiment.fps else "step 39"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.set_viewport_size(LAPTOP)
    wait_for_repaint(page)
    assert (
        page.evaluate("({ width: document.body.scrollWidth, height: document.body.scrollHeight })") == LAPTOP
    )
    assert page.locator(".chart canvas").count() == embodiment.action_dim


def test_page_shows_latest_embedded_image_of_long_episode(open_trace, monkeypatch):
    monkeypatch.setattr(frame_buffers, "MAX_VIDEO_FRAMES", 10)
    embodiment = make_joint_embodiment(1, cameras="a")
    episode = make_sine_episode(embodiment, 30)
    page = open_trace(make_trace(embodiment, episode, make_plans(episode)))
    page.keyboard.press("End")
    assert_displayed_frame(page, 27)
    expect(page.locator("#caption")).to_contain_text("one image in 3")


def test_page_escapes_user_text(open_trace):
    text = "</script><b><!--<script> </title>&amp; $trace \u2028 抓"
    embodiment = make_embodiment([Dimension(text, text)], cameras=[text])
    episode = replace(make_sine_episode(embodiment, 10, instructions=text), name=text + "\udcff")
    page = open_trace(make_trace(embodiment, episode, make_plans(episode)))
    page.locator(".chart canvas").hover()
    for selector in ("h1", "#caption", "figcaption", ".chart strong", ".chart .bar span", "#tooltip strong"):
        assert page.locator(selector).evaluate("(element, text) => element.textContent.includes(text)", text)
    assert page.title().startswith("</script><b><!--<script> </title>&amp; $trace")
    assert page.locator("b").count() == 0
