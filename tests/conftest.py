"""Options, reports and fixtures that all tests share."""

import gc
import os
import sys
from collections import Counter
from functools import partial
from itertools import islice

import pytest
from hypothesis import settings

from tests.support.chain import open_chain, open_facilitator
from tests.support.daemon import Daemon, forking
from tests.support.released import install_release

RECURSION_LIMIT = sys.getrecursionlimit()
# These take the longest, or build something large that their tests share. Each begins the share of
# one pytest worker, so that no core is idle while one of them runs at the end.
FIRST_TO_RUN = (
    "tests/systemd/",
    "tests/test_installation.py",
    "tests/interop/test_endurance.py",
    "tests/interop/test_nat.py",
    "tests/sim/test_seeds.py",
    "tests/node/paywall/test_limits.py",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--slow", action="store_true", help="also run tests that take many minutes")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from searching the imported libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def longest_first(items, workers):
    """Order the tests for `--dist worksteal`, which starts each worker on an equal share."""
    shares = [[] for _ in range(workers)]
    for number, prefix in enumerate(FIRST_TO_RUN):
        shares[number % workers] += [item for item in items if item.nodeid.startswith(prefix)]
    others = (item for item in items if not item.nodeid.startswith(FIRST_TO_RUN))
    ordered = []
    for number, share in enumerate(shares):
        length = (len(items) - len(ordered)) // (workers - number)
        ordered += [*share, *islice(others, max(0, length - len(share)))]
    return [*ordered, *others]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        items[:] = longest_first(items, int(workers))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Give a test new module fixtures if a later test of its file has just used the old ones.

    Work stealing can run the tests of a file out of order, and a test near the end of a file may
    leave a shared daemon stopped or changed.
    """
    if nextitem is not None and nextitem.path == item.path:
        position = item.session.items.index
        if position(nextitem) < position(item):
            item.session._setupstate.teardown_exact(item.getparent(pytest.Module).parent)


def pytest_terminal_summary(terminalreporter, config):
    """Say what was skipped. Each reason names what is missing, and how to get it."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if not reasons and config.get_verbosity() < 0:
        return
    terminalreporter.section("skipped tests")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason}")
    if not reasons:
        terminalreporter.line("No test was skipped.")
    if not config.getoption("--slow"):
        terminalreporter.line("The tests that take many minutes run only with --slow.")


def fail_if_skipped(config, report):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped(collector.config, (yield))


@pytest.fixture(autouse=True)
def _usual_recursion_limit():
    """Importing eth_account raises the limit beyond what the C stack holds, so put it back."""
    sys.setrecursionlimit(RECURSION_LIMIT)


@pytest.fixture(scope="session", autouse=True)
def _forked_daemons():
    with forking():
        yield


@pytest.fixture
def daemons(tmp_path):
    """Makes `Daemon`s by name and ends them after the test. No daemon may log a traceback."""
    made = []

    def make(name, services=(), **options):
        made.append(Daemon(tmp_path / name, services, **options))
        return made[-1]

    yield make
    for daemon in made:
        daemon.close()
    for daemon in made:
        assert "Traceback" not in daemon.log(), daemon.log()


@pytest.fixture(scope="session")
def released_program(tmp_path_factory):
    return install_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def released_daemons(daemons, released_program):
    """Like `daemons`, but each node is made and run by the last release of tallynode."""
    return partial(daemons, program=released_program, is_released=True)


@pytest.fixture(scope="session")
def chain():
    with open_chain() as opened:
        yield opened


@pytest.fixture
def facilitator(chain):
    with open_facilitator(chain) as opened:
        yield opened
