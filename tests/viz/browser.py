"""Headless Chromium, for the tests and the benchmark."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


def wait_for_repaint(page):
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def capture_canvas(page, selector):
    wait_for_repaint(page)
    return page.locator(f"{selector} canvas").first.evaluate("(canvas) => canvas.toDataURL()")
