"""The process that ends a daemon's tasks when the daemon is killed."""

import logging
import os
import subprocess
import sys

import trio

from tallynode.node.executors import reaper
from tallynode.node.executors.process import child_environment, wait_for_exit

log = logging.getLogger(__name__)

RESTART_SECS = 1.0

# It waits as a shell, which is far smaller than Python. Nobody writes to its input, so `read`
# returns only when the daemon's end of the pipe closes.
_SCRIPT = 'trap "" HUP INT TERM; read line; exec "$@"'


async def guard(
    mark: int, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """Keep a guardian alive until cancelled. If the first cannot start, neither does the daemon."""
    watched, held = os.pipe()
    try:
        guardian = _start(mark, watched)
        task_status.started()
        while True:
            try:
                await wait_for_exit(guardian)
            finally:
                guardian.kill()
                with trio.move_on_after(reaper.KILL_WAIT_SECS, shield=True):
                    await wait_for_exit(guardian)
            log.warning("the guardian of running tasks has ended; starting another")
            await trio.sleep(RESTART_SECS)
            try:
                guardian = _start(mark, watched)
            except OSError as error:
                log.error("cannot start a guardian: %s", error)
    finally:
        os.close(watched)
        os.close(held)


def _start(mark: int, watched: int) -> subprocess.Popen[bytes]:
    sweep = [sys.executable, "-I", "-S", reaper.__file__, str(mark)]
    return subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "tallynode-guardian", *sweep],
        stdin=watched,
        stdout=subprocess.DEVNULL,
        cwd="/",
        env=child_environment(),
        start_new_session=True,
    )
