"""Work that outlives its caller: its exception is raised in the caller, or is logged."""

import pytest
import trio
import trio.testing

from tallynode.node.support.aio import detached
from tallynode.node.support.errors import Refused


async def abandon(nursery, error, *, fail_at_once):
    """Cancel a caller, and let its work fail either in the same turn of the loop or later."""
    go_on = trio.Event()

    async def work():
        caller.cancel()
        if not fail_at_once:
            await go_on.wait()
        raise error

    with trio.CancelScope() as caller:
        await detached(nursery, work)
    assert caller.cancelled_caught
    go_on.set()
    await trio.testing.wait_all_tasks_blocked()


@pytest.mark.parametrize("fail_at_once", [True, False])
async def test_an_exception_is_logged_once_when_nobody_waits(nursery, caplog, fail_at_once):
    bug = KeyError("a bug")
    await abandon(nursery, bug, fail_at_once=fail_at_once)
    assert [(record.levelname, record.exc_info[1]) for record in caplog.records] == [("ERROR", bug)]


async def test_a_refusal_that_nobody_waits_for_is_logged_without_a_traceback(nursery, caplog):
    await abandon(nursery, Refused("wrong_state", "the order is closed"), fail_at_once=False)
    [record] = caplog.records
    assert "the order is closed" in record.message and not record.exc_info


async def test_a_waiting_caller_gets_the_exception_and_nothing_is_logged(nursery, caplog):
    async def work():
        raise KeyError("a bug")

    with pytest.raises(KeyError):
        await detached(nursery, work)
    assert not caplog.records
