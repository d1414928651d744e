"""The duties of process 1, which the daemon is when it is the only command of a container.

Every orphan becomes a child of process 1, and stays a zombie until process 1 collects its exit
status. The daemon cannot do that itself, because waiting for any child could take the exit status
of a task away from the code that waits for that task. So process 1 forks, and the daemon is the
child.
"""

import os
import signal

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_KILLED_STATUS_BASE = 128  # Shells and container runtimes add a fatal signal's number to this.


def fork_if_process_one() -> None:
    """Return in the process that is to be the daemon. Call this before any thread is started."""
    if os.getpid() != 1:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_FORWARDED})
    if daemon := os.fork():
        os._exit(_reap_until_exit(daemon))
    # In process 1's group the daemon would get each Ctrl-C twice, and a second signal cuts tasks.
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)


def _reap_until_exit(daemon: int) -> int:
    """Forward signals to the daemon and collect orphans. Return the daemon's exit status."""
    while True:
        if (number := signal.sigwait({signal.SIGCHLD, *_FORWARDED})) != signal.SIGCHLD:
            os.kill(daemon, number)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == daemon:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else _KILLED_STATUS_BASE - code
