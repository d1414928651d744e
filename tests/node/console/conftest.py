import pytest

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
