import pytest

from tests.support.browser import open_chromium, signing_in
from tests.support.console import MarketDaemon


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One daemon for a whole file. Each test makes profiles of its own."""
    daemon = MarketDaemon(tmp_path_factory.mktemp("console") / "m")
    try:
        yield daemon.start()
    finally:
        daemon.close()
    assert "Traceback" not in daemon.log(), daemon.log()


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as chromium:
        yield chromium


@pytest.fixture
def sign_in(browser):
    with signing_in(browser) as sign_in:
        yield sign_in
