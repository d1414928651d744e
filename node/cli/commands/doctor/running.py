"""Checks what a running daemon reports about itself and its wallet."""

from collections.abc import Iterator

from tallynode import __version__
from tallynode.config.model import Config
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning
from tallynode.node.cli.support.format import duration
from tallynode.node.cli.support.invocation import Invocation
from tallynode.wire.admin.money import WalletView
from tallynode.wire.admin.status import NodeStatus

RENEW_CREDENTIAL_SECS = 2 * 86400  # A credential that expires this soon gets a warning.


def _needs_reload(config: Config, status: NodeStatus) -> bool:
    """Compare the parts of the config that the status shows: the peers and the services."""
    loaded_peers = {(peer.name, peer.node_id) for peer in status.peers if peer.name}
    loaded_services = {(sold.service_id, sold.revision, sold.amount) for sold in status.services}
    peers = {(peer.name, str(peer.node_id)) for peer in config.peers}
    services = {
        (service.id, service.revision, service.price and str(service.price.amount))
        for service in config.services
    }
    return loaded_peers != peers or loaded_services != services


def check_daemon(
    invocation: Invocation, config: Config | None, status: NodeStatus
) -> Iterator[Finding]:
    found = []
    if error := status.journal_error:
        fix = "Free space or repair the disk. The daemon keeps trying, and its log has the details."
        found.append(problem("daemon", f"cannot use the journal: {error}", fix))
    if error := status.facilitator_error:
        fix = "Check facilitator_url, the API key and the account's billing. Sales then resume."
        found.append(problem("daemon", f"refuses new quotes: {error}", fix))
    if status.stopping:
        found.append(warning("daemon", "is stopping", "Wait for the running tasks to end."))
    if status.version != __version__:
        detail = f"is version {status.version}, and this command is {__version__}"
        found.append(warning("daemon", detail, "Restart the daemon from this installation."))
    if config and _needs_reload(config, status):
        detail = "has other peers or services than the config has"
        found.append(warning("daemon", detail, f"Run:  {invocation.command_line('reload')}"))
    see_queues = f"See:  {invocation.command_line('unresolved')}"
    for what, number in (
        ("tasks and orders", status.unresolved.tasks + status.unresolved.orders),
        ("payouts", status.unresolved.payouts),
        ("prepaid balances", status.unresolved.balances),
    ):
        if number:
            found.append(warning("daemon", f"unresolved {what}: {number}", see_queues))
    if status.awaiting_approval:
        detail = f"orders that wait for approval: {status.awaiting_approval}"
        found.append(warning("daemon", detail, f"See:  {invocation.command_line('order list')}"))
    yield from found or [ok("daemon", f"running, on {status.listen}")]


def check_organisation(invocation: Invocation, status: NodeStatus) -> Iterator[Finding]:
    if (organisation := status.organisation) is None:
        return
    fix = f"Issue a new one with `net-mesh org`, and run:  {invocation.command_line('reload')}"
    if organisation.fault:
        yield problem("organisation", organisation.fault, fix)
        return
    expiries = [(organisation.membership_expires_at, "membership certificate")]
    if organisation.dispatcher_grant_expires_at is not None:
        expiries.append((organisation.dispatcher_grant_expires_at, "dispatcher grant"))
    expires_at, noun = min(expiries)
    detail = f"the {noun} expires in {duration(max(0, expires_at - status.now))}"
    if expires_at - status.now < RENEW_CREDENTIAL_SECS:
        yield warning("organisation", detail, fix)
    else:
        yield ok("organisation", detail)


def check_services(invocation: Invocation, status: NodeStatus) -> Iterator[Finding]:
    for service in status.services:
        name = f"{service.service_id} (revision {service.revision})"
        if service.state == "failing":
            reload = invocation.command_line("reload")
            fix = f"The daemon keeps trying. After a change to the program, run:  {reload}"
            yield problem("service", f"{name} is failing: {service.error}", fix)
        elif service.state == "loading":
            fix = "Buyers wait until the worker reads its standard input."
            yield warning("service", f"{name} is loading", fix)
        else:
            yield ok("service", f"{name} is ready")


def check_wallet(wallet: WalletView) -> Iterator[Finding]:
    for balance in wallet.assets:
        if balance.shortfall:
            fix = f"Send the missing amount to {wallet.address}. Until then, payouts may fail."
            yield problem("wallet", str(balance.comparison), fix)
        elif balance.error is None:
            yield ok("wallet", balance.comparison or f"{balance.shown} on {balance.network}")
        else:
            detail = f"cannot read {balance.symbol} on {balance.network}: {balance.error}"
            fix = "Check rpc_url. The node reads the chain to decide payments that are in doubt."
            yield warning("wallet", detail, fix)
