"""Headless Chromium, in which a page may show no errors and make no requests."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import toys
from tests.support.results import HOSTILE, every_kind

_QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"


@pytest.fixture(scope="package")
def results(toy, tmp_path_factory):
    return every_kind(toy("known"), toys.save_encoder(tmp_path_factory.mktemp("bert"), "bert"), HOSTILE)


@pytest.fixture(scope="package")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    assert found, "these tests need chromium or google-chrome on the PATH"
    expect.set_options(timeout=20_000)  # other tests may keep the processor busy
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=_QUIET)


@pytest.fixture
def visit(browser):
    @contextmanager
    def visit(path, width=1200, height=900):
        page, trouble = browser.new_page(viewport={"width": width, "height": height}, offline=True), []
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(path.parent.as_uri()) or trouble.append(request.url))
        page.set_default_timeout(120_000)  # a report holds all of plotly, which a busy processor loads slowly
        page.goto(path.as_uri())
        yield page
        page.close()
        assert not trouble

    return visit
