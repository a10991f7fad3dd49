"""The player and the episode table in Chromium, by mouse, keyboard and touch, on a desktop and a phone."""

from dataclasses import replace

import pytest
import tomli
from playwright.sync_api import expect

from acot.data.dataset import open_dataset
from acot.viz.dataset_viewer import write_episode_player, write_episode_table
from acot.viz.frame_buffers import VideoBuffer
from acot.viz.page import write_page
from tests.viz.browser import CHROMIUM, capture_canvas, launch_chromium, wait_for_repaint
from tests.viz.trace_builders import (
    execute_with_delay,
    fill_buffer,
    make_piper_embodiment,
    make_plans,
    make_sine_episode,
    make_trace,
    write_dataset,
)

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
expect.set_options(timeout=20_000)  # In milliseconds, to tolerate a loaded machine
VIEWPORTS = {"desktop": {"width": 1366, "height": 768}, "phone": {"width": 390, "height": 844}}
MARKUP = '</script><b>"&amp; $document'
IS_UNOBSCURED = """(element) => {
  const { x, y, width, height } = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """With player.html, and table.html and episode.html for the dataset in data/."""
    directory, embodiment = tmp_path_factory.mktemp("pages"), make_piper_embodiment(1, cameras="a")
    episode = make_sine_episode(embodiment, 60, instructions="fold the towel " * 60)
    plans = make_plans(episode, noise=0.01)
    plans[10].reference_samples[..., 0] += 0.05  # Larger in RMS, but smaller at its peak
    episode = execute_with_delay(episode, plans, 0)
    plans[10].reference_samples[:, 3, 6] = episode.action[16, 6] + 0.068
    episode.action[14, 0] += 0.01
    trace = replace(make_trace(embodiment, episode, plans, is_recorded=True), threshold=0.5)
    write_page(trace, fill_buffer(VideoBuffer(60), embodiment), directory / "player.html")

    names = [f"episode_{index}.h5" for index in range(52)] + ["\"<b>'.h5"]
    write_dataset(directory / "data", names, MARKUP, nan_frame=7)
    dataset = open_dataset(directory / "data", {"exclude": [5]})
    write_episode_table(dataset, directory / "table.html", ["acot", "data", "view", "data"])
    index = [metadata.name for metadata in dataset.episode_metadata].index(names[0])
    write_episode_player(dataset[index : index + 2], 0, directory / "episode.html")
    return directory


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=VIEWPORTS)
def page(browser, request):
    """A script error or a CSP violation fails the tests."""
    page, errors = browser.new_page(viewport=VIEWPORTS[request.param], has_touch=True), []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    page.close()
    assert errors == []


@pytest.fixture(params=["mouse", "keyboard", "touch"])
def activate(request):
    return {
        "mouse": lambda locator: locator.click(),
        "keyboard": lambda locator: locator.press("Space"),
        "touch": lambda locator: locator.tap(),
    }[request.param]


def open_file(page, file):
    page.goto(file.as_uri())
    wait_for_repaint(page)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_player_names_worst_joint_and_shows_values(page, directory, activate):
    open_file(page, directory / "player.html")
    activate(page.locator("#worst button").first)
    expect(page.locator("#peak")).to_have_text("Max error: gripper, 0.068 m at 1.6 s (0.68 \u03c3)")
    expect(page.locator(".chart.worst")).to_contain_text("gripperexecuted")
    expect(page.locator(".chart.worst .values")).to_contain_text("reference")
    assert page.locator(".chart.worst canvas").evaluate(IS_UNOBSCURED)
    expect(page.locator("#scores")).to_contain_text("Monitor")
    assert page.evaluate("modifiedFrames") == [14]
    clamped_height = page.locator("h1").bounding_box()["height"]
    activate(page.locator("#expand"))
    assert page.locator("h1").bounding_box()["height"] > clamped_height


def test_player_controls_are_reachable_by_keyboard(page, directory):
    open_file(page, directory / "player.html")
    while page.evaluate("document.activeElement.id") != "speed":
        page.keyboard.press("Tab")
        assert page.locator(":focus").evaluate(IS_UNOBSCURED)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#speed")).to_have_value("4")
    initial_image = capture_canvas(page, "#workspace")
    page.locator("#workspace canvas").press("ArrowRight")
    assert capture_canvas(page, "#workspace") != initial_image and page.evaluate("view.frame") == 0
    assert page.evaluate("""() => {
      const workspace = panels.find((panel) => panel.orbit), links = trace.workspace.linkPositions;
      const points = range(links.quantized.length / 3).map((row) => links.getPoint(row));
      const { width, height } = workspace.plot;
      return points.map(workspace.createProjection())
        .every(([x, y]) => x > 0 && x < width && y > 0 && y < height);
    }""")


def test_player_tooltip_survives_tap_and_is_never_stale(page, directory):
    open_file(page, directory / "player.html")
    page.locator(".chart canvas").first.tap()
    expect(page.locator("#tooltip")).to_contain_text("Executed")
    expect(page.locator("#tooltip")).to_be_visible()
    page.locator(".chart canvas").first.hover()
    page.keyboard.press("End")
    expect(page.locator("#tooltip")).to_be_hidden()


def test_table_selection_drops_exactly_those_episodes(page, directory, activate):
    open_file(page, directory / "table.html")
    expect(page.locator("td.instruction").last).to_contain_text(MARKUP)
    assert page.locator("b").count() == 0
    activate(page.get_by_role("button", name="Frames", exact=True))
    activate(page.locator("#rows input").nth(1))
    activate(page.locator("#next"))
    activate(page.locator("#rows input").last)
    page.locator("#search").fill("episode_50")
    activate(page.locator("#drop-matches"))
    activate(page.locator("#copy"))
    expect(page.locator("#copy")).to_have_text("Copied")
    dataset = open_dataset(directory / "data", tomli.loads(page.input_value("#config")))
    assert set(dataset.excluded_names) == {"episode_1.h5", "episode_5.h5", "episode_50.h5", "\"<b>'.h5"}
    page.locator("#search").fill("")
    page.locator("#filter").select_option("To drop")
    expect(page.locator("#rows tr")).to_have_count(3)


def test_episode_player_seeks_to_problem(page, directory, activate):
    open_file(page, directory / "episode.html")
    activate(page.get_by_role("button", name="Go to 0.7 s"))
    expect(page.locator("#cameras")).to_have_attribute("data-frame", "7")
    expect(page.locator("#scores")).not_to_contain_text("none")
    activate(page.locator("#play"))
    expect(page.locator("#cameras")).to_have_attribute("data-frame", "19")
