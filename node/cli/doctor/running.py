"""What a running daemon says of itself."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tallynode.config.model import Config
from tallynode.node.cli.doctor.result import Finding, ok, problem, warning


def _is_stale(config: Config, status: Mapping[str, Any]) -> bool:
    """As far as the status shows the config."""
    peers = {(it["name"], it["node_id"]) for it in status["peers"] if it["name"]}
    services = {(it["service_id"], it["revision"], it["amount"]) for it in status["services"]}
    return peers != {(it.name, str(it.node_id)) for it in config.peers} or services != {
        (it.id, it.revision, it.price and str(it.price.amount)) for it in config.services
    }


def daemon(
    config: Config | None, status: Mapping[str, Any], version: str, spell: Callable[[str], str]
) -> Iterator[Finding]:
    found = []
    if error := status.get("journal_error"):
        fix = "Free space or mend the disk; the daemon keeps trying. Its log has the details."
        found.append(problem("daemon", f"it cannot use the journal: {error}", fix))
    if error := status.get("facilitator_error"):
        fix = "Check facilitator_url and its token. Sales resume by themselves once it answers."
        found.append(problem("daemon", f"it refuses new quotes: {error}", fix))
    if status.get("stopping"):
        found.append(warning("daemon", "it is stopping", "Wait for its running tasks to end."))
    if status["version"] != version:
        detail = f"it is version {status['version']}, and this command is {version}"
        found.append(warning("daemon", detail, "Restart it from this installation."))
    if config and _is_stale(config, status):
        detail = "its peers or services are not those in the config"
        found.append(warning("daemon", detail, f"Run:  {spell('reload')}"))
    if waiting := status["unresolved"]["tasks"] + status["unresolved"]["orders"]:
        detail = f"unresolved tasks and orders: {waiting}"
        found.append(warning("daemon", detail, f"See:  {spell('unresolved')}"))
    if held := status.get("awaiting_approval"):
        detail = f"orders that wait for approval: {held}"
        found.append(warning("daemon", detail, f"See:  {spell('order list')}"))
    yield from found or [ok("daemon", f"running, on {status['listen']}")]


def wallet(view: Mapping[str, Any]) -> Iterator[Finding]:
    for it in view["assets"]:
        if it["error"] is None:
            yield ok("wallet", f"{it['shown']} on {it['network']}")
        else:
            detail = f"cannot read {it['symbol']} on {it['network']}: {it['error']}"
            yield warning("wallet", detail, "Mend rpc_url: the chain decides payments in doubt.")
