"""Tells the operator what this kernel can enforce, and why a program may have been denied."""

import logging
import platform
import re

from msgspec.structs import replace

from tallynode.config.errors import ConfigError
from tallynode.config.model import Config
from tallynode.node.executors.launcher import Job, Outcome, Program
from tallynode.node.executors.sandbox import landlock, seccomp

log = logging.getLogger(__name__)

# For each Landlock ABI, the Linux that introduced it, and what a task can do on any older Linux.
_GAPS = (
    (landlock.ABI_REFER, "5.19", "cannot move or link a file into another directory"),
    (landlock.ABI_TRUNCATE, "6.2", "cannot use truncate(2) or io_uring, even on its own files"),
    (
        landlock.ABI_SCOPES,
        "6.12",
        "can signal its user's other processes, and the daemon by the id of a thread",
    ),
    (
        landlock.ABI_CONNECT,
        "7.1",
        "can connect to its user's unix sockets, such as those of Docker, D-Bus and tmux",
    ),
)
# What the C library, Python, Node.js and SQLite say when the sandbox refuses something.
_DENIAL = re.compile(
    "permission denied|operation not permitted|read-only file system|PermissionError|EACCES|EPERM"
    "|unable to open database file|readonly database",
    re.IGNORECASE,
)
ADVICE = (
    "the sandbox may have denied an access. Add the path to the service's `writable`, or write "
    "under $HOME or $TMPDIR; pass a secret with `secrets` or `env_file`. "
    "`sandbox = false` turns the sandbox off"
)


def why_unsupported() -> str | None:
    if not seccomp.knows_this_architecture():
        return f"the sandbox needs a 64-bit Python on x86-64, ARM or RISC-V ({platform.machine()})"
    if not landlock.abi():
        return (
            "the sandbox needs Landlock (Linux 5.13 or later), which this kernel lacks or which "
            "an old container runtime or systemd unit blocks"
        )
    return None


def require_support(config: Config) -> None:
    """Raise ConfigError if a service needs the sandbox, and this host cannot provide one."""
    for index, service in enumerate(config.services):
        if service.sandbox and (cause := why_unsupported()):
            raise ConfigError(
                config.path,
                f"services[{index}] (service {service.id!r})",
                f"{cause}. To run the service anyway, write `sandbox = false` in its entry. "
                "Without systemd, its tasks can then read the node's keys",
            )


def gaps() -> list[str]:
    """Describe each way in which the sandbox on this kernel differs from the full one."""
    return [
        f"before Linux {linux}, a task {what}" for abi, linux, what in _GAPS if landlock.abi() < abi
    ]


def was_denied(program: Program, message: str) -> bool:
    """Whether a message of a confined program speaks of a denied access."""
    return program.sandbox is not None and _DENIAL.search(message) is not None


def with_advice(program: Program, message: str) -> str:
    """Add `ADVICE` to a message for the operator, if the message speaks of a denied access."""
    return f"{message} ({ADVICE})" if was_denied(program, message) else message


def explain_denial(job: Job, outcome: Outcome) -> Outcome:
    """Add `ADVICE` to the daemon's log and to the job's own log, if the job failed on a denial."""
    if outcome.kind in ("completed", "cancelled") or ADVICE in outcome.log:
        return outcome
    if not was_denied(job.program, f"{outcome.error}\n{outcome.log}"):
        return outcome
    # The path is not logged, because the path may come from the prompt.
    log.warning("task %r of service %r failed; %s", job.task_id, job.service, ADVICE)
    return replace(outcome, log=f"{outcome.log.rstrip()}\ntallynode: {ADVICE}".lstrip())
