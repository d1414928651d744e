"""The guardian, a small process that ends the daemon's tasks if the daemon is killed."""

import logging
import os
import subprocess
import sys

import trio

from tallynode.node.executors import reaper
from tallynode.node.executors.process import child_environment, wait_for_exit

log = logging.getLogger(__name__)

RESTART_SECS = 1.0

# The guardian waits as a shell, which needs far less memory than Python. Its input is a pipe to
# which nobody writes, so `read` returns only when the daemon dies and the pipe closes. The shell
# then replaces itself with reaper.py.
_SCRIPT = 'trap "" HUP INT TERM; read line; exec "$@"'


async def guard(
    mark: int, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """Keep a guardian running until cancelled. Raises OSError if the first one cannot start."""
    read_end, write_end = os.pipe()
    try:
        guardian = _start(mark, read_end)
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
                guardian = _start(mark, read_end)
            except OSError as error:
                log.error("cannot start a guardian: %s", error)
    finally:
        os.close(read_end)
        os.close(write_end)


def _start(mark: int, read_end: int) -> subprocess.Popen[bytes]:
    reap = [sys.executable, "-I", "-S", reaper.__file__, str(mark)]
    return subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "tallynode-guardian", *reap],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        cwd="/",
        env=child_environment(),
        start_new_session=True,
    )
