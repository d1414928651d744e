"""Checks that the services' tasks are confined, and says what this kernel leaves open."""

from collections.abc import Iterator

from tallynode.config.hosting import Hosting
from tallynode.config.model import Config
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning


def check_sandbox(config: Config) -> Iterator[Finding]:
    # These are imported here, because they load trio, which most commands do not need.
    from tallynode.node.executors.sandbox import landlock, rules, support

    hosted = Hosting.of(config.directory) is not None
    for name in sorted({service.id for service in config.services if not service.sandbox}):
        harm = "other services' files" if hosted else "the node's keys and use admin.sock"
        detail = f"service {name!r} has sandbox = false, so its tasks can read {harm}"
        yield warning(
            "sandbox", detail, "Remove that key, and list what they change in `writable`."
        )
    if not any(service.sandbox for service in config.services):
        return
    if cause := support.why_unsupported():
        yield problem(
            "sandbox", cause, "Use a newer Linux, or give each service `sandbox = false`."
        )
        return
    detail = f"tasks are confined, with version {landlock.abi()} of Landlock"
    yield ok("sandbox", "; ".join((detail, *support.gaps())))
    if not hosted and rules.has_nvidia_gpu() and not rules.may_write_proc():
        detail = "CUDA may fail to start, because tasks that run as root cannot write under /proc"
        yield warning("sandbox", detail, "Run the daemon as an ordinary user.")
