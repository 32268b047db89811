import pytest
from playwright.sync_api import sync_playwright

from tests.peers.programs import installed


@pytest.fixture(scope="session")
def browser():
    chromium = installed("chromium", "chromium", "fonts-dejavu-core")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
