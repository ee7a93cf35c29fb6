import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from browser_notice import NO_BROWSER


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None and not os.environ.get("CI"):
        pytest.skip(NO_BROWSER)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser):
    """Opens a page, which must ask for nothing else and raise no error."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 1300}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)

    def open_file(path):
        page.on("request", lambda r: r.url == path.as_uri() or faults.append(r.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_file
    page.close()
    assert faults == []
