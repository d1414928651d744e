"""Runs a node as a process.

This module gives the node its real socket, clock and launcher. It starts what the operator talks
to, which is the admin socket, the metrics port and the console, and it starts the paywall. It
also handles signals, and reports to systemd.

An optional part is imported only if the node uses it, which saves time at the start and memory.
"""

import gc
import linecache
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from tallynode.config import layout
from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.config.model import Config, HostPort
from tallynode.journal.admissions import Key
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.thread import AdaptiveCommitter, in_thread
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.listener import AdminSocketError, GroupRefused
from tallynode.node.admin.http.routing import Routes
from tallynode.node.admin.http.server import serve_admin
from tallynode.node.admin.routes import (
    artifacts,
    console,
    conversations,
    events,
    maintenance,
    market,
    members,
    metrics,
    money,
    offers,
    orders,
    peers,
    prepaid,
    status,
    tasks,
    unresolved,
)
from tallynode.node.admin.watching import Watcher
from tallynode.node.chain.http import Http
from tallynode.node.chain.rpc import rpc_chains
from tallynode.node.daemon import Node, World, open_node, own_journal
from tallynode.node.executors.launcher import Launcher
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.sandbox.modes import ModeKeeper
from tallynode.node.executors.sandbox.support import require_support
from tallynode.node.mesh.udp import open_udp
from tallynode.node.observe.gauges import Gauges, read_gauges
from tallynode.node.recovery.offline import check
from tallynode.node.requester.web.steps import MAX_RESULT_BYTES
from tallynode.node.settlement.mock import MockSettler
from tallynode.node.support import logs
from tallynode.node.support.errors import Refused, first_error
from tallynode.node.support.sd_notify import Notifier
from tallynode.node.systemd.secrets import close_secrets, named_secrets

if TYPE_CHECKING:
    from tallynode.node.console.context import Backend

log = logging.getLogger(__name__)

# These errors can stop the start. The operator is shown their message, without a traceback.
_EXPLAINED = (AdminSocketError, ConfigError, JournalUnavailable, Refused)
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# systemd is asked to wait this long for each step of the start, so that a hang still times out.
_START_STEP_SECS = 600
_ALLOCATIONS_PER_COLLECTION = 20_000


def run(config_path: Path) -> None:
    """Run the daemon until it is told to stop."""
    # attrs has cached the source of every method that it generated, which is almost a megabyte.
    linecache.clearcache()
    config = check(config_path)
    require_support(config)
    logs.configure(config.log_level)
    try:
        trio.run(_serve, config, Notifier(), os.environ.get("TALLYNODE_RUNNER"))
    except* _EXPLAINED as group:
        raise first_error(group) from None
    finally:
        logs.finish()


def _open_launcher(config: Config, runner: str | None) -> AbstractAsyncContextManager[Launcher]:
    if not runner:
        return open_local_launcher(config.directory)
    from tallynode.node.executors.runner.client import open_remote_launcher

    close_secrets(config.path, named_secrets(config))
    return open_remote_launcher(runner)


def _systemd_status(node: Node) -> str:
    connected = sum(peer.connected for peer in node.mesh.peers())
    load = f"{node.provider.running_tasks} task(s) running, {connected} peer(s) connected"
    state = "Stopping" if node.provider.stopping else "Ready"
    return f"{state}: {node.journal.failure or load}"


async def _journal_answers(journal: Journal) -> bool:
    """Check that the journal takes a write. A sync that hangs makes the watchdog fire."""
    try:
        await journal.write(lambda db: None)
    except JournalUnavailable:
        # A write that failed shows that the writer is alive, and a restart would not free any disk
        # space. A write that was refused because the queue is full shows no such thing.
        return journal.failure is not None
    return True


def _gauges(node: Node) -> Gauges:
    return read_gauges(node.config, node.journal, node.queues, node.world.now_ns())


def _metrics(node: Node) -> metrics.Metrics:
    return metrics.Metrics(
        config=lambda: node.config,
        mesh=node.mesh,
        provider=node.provider,
        totals=node.observer.totals,
        read_gauges=partial(_gauges, node),
        counters=node.world.counters,
    )


def admin_routes(
    node: Node,
    mesh_address: HostPort,
    reload: Callable[[], Awaitable[None]],
    create_login_link: console.CreateLoginLink | None = None,
) -> Routes:
    """Build the admin API's route table. Each subject receives only the parts that it uses."""
    journal, world, requester = node.journal, node.world, node.requester

    def config() -> Config:
        return node.config

    return [
        *status.routes(
            config=config,
            journal=journal,
            mesh=node.mesh,
            mesh_address=mesh_address,
            provider=node.provider,
            markets=node.markets,
            income=node.observer.income,
            read_gauges=partial(_gauges, node),
            counters=world.counters,
        ),
        *metrics.routes(_metrics(node)),
        *unresolved.routes(config, journal, world.now_ns),
        *maintenance.routes(config, journal, node.chain, world.now_ns, reload),
        *peers.routes(config, journal, node.mesh),
        *members.routes(config, journal, node.mesh, node.membership),
        *money.routes(config, journal, node.chain),
        *prepaid.routes(config, journal, requester),
        *events.routes(
            config, node.observer.feed, partial(Watcher, node.nursery, node.provider, requester)
        ),
        *offers.routes(config, node.mesh, requester),
        *orders.routes(config, journal, requester, world.random),
        *conversations.routes(config, journal, requester, world.now_ns),
        *artifacts.routes(config, journal, node.artifact_store, requester),
        *tasks.routes(config, journal, node.provider),
        *market.routes(
            config=config,
            markets=node.markets,
            requester=requester,
            random=world.random,
        ),
        *console.routes(config, create_login_link),
    ]


def console_backend(node: Node) -> "Backend":
    """Collect what the console shows. Only a node with a console pays for these imports."""
    from tallynode.node.console import records
    from tallynode.node.console.catalog import MeshCatalog
    from tallynode.node.console.context import Backend
    from tallynode.node.console.following import FollowedOrders
    from tallynode.node.console.search import PURCHASES, SALES, Search

    return Backend(
        journal=node.journal,
        mesh=node.mesh,
        artifacts=node.artifact_store,
        market=node.market,
        markets=node.markets,
        provider=node.provider,
        requester=node.requester,
        config=lambda: node.config,
        now_ns=node.world.now_ns,
        read_gauges=partial(_gauges, node),
        sales=Search(
            node.nursery,
            node.journal,
            SALES,
            node.observer.changed_tasks,
            lambda admission: records.sale_document(node.config, admission),
        ),
        purchases=Search(
            node.nursery,
            node.journal,
            PURCHASES,
            node.observer.changed_orders,
            lambda order: records.purchase_document(node.config, order),
        ),
        followed=FollowedOrders(node.nursery, node.requester),
        catalog=MeshCatalog(node.nursery, lambda: node.config, node.requester),
    )


async def _start_console(node: Node) -> console.CreateLoginLink | None:
    """Start the console if the config asks for one, and return the function that signs users in."""
    if (address := node.config.console_listen) is None:
        return None
    # These are imported here, so that a node without a console does not load the web libraries.
    from tallynode.node.console.server import serve_console
    from tallynode.node.console.signin import SignIns

    backend = console_backend(node)
    sign_ins: SignIns = await node.nursery.start(serve_console, backend, address, node.world.random)
    return sign_ins.login_link


async def _start_paywall(node: Node) -> None:
    if (settings := node.config.paywall) is not None:
        from tallynode.node.paywall.server import serve_paywall  # This loads the web libraries.

        await node.nursery.start(
            serve_paywall, lambda: node.config, settings.listen, node.provider, node.world.counters
        )


async def _start_operator_servers(
    node: Node, mesh_address: HostPort, reload: Callable[[], Awaitable[None]]
) -> None:
    """Return once the metrics port, the console and the admin socket are listening."""
    config, nursery = node.config, node.nursery
    if config.metrics_listen is not None:
        from tallynode.node.observe.http import serve_metrics

        bound = await nursery.start(serve_metrics, config.metrics_listen, _metrics(node).scrape)
        log.info("metrics are at http://%s/metrics", bound)
    routes = admin_routes(node, mesh_address, reload, await _start_console(node))
    socket = config.directory / layout.ADMIN_SOCKET
    try:
        await nursery.start(serve_admin, socket, routes, config.read_group)
    except GroupRefused as error:
        raise ConfigError(config.path, "admin.read_group", str(error)) from None


async def _serve(config: Config, notifier: Notifier, runner: str | None) -> None:
    counters: Counter[str] = Counter()
    async with AsyncExitStack() as stack:
        # When the receiver closes, it raises its unread signals again. Those must not kill us.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signals = stack.enter_context(trio.open_signal_receiver(*_SIGNALS))
        notifier.starting("Opening the journal", _START_STEP_SECS)
        journal = stack.enter_context(own_journal(config, in_thread, AdaptiveCommitter()))
        try:
            udp = await stack.enter_async_context(open_udp(config.listen, counters))
        except OSError as error:
            message = f"cannot listen on {config.listen} (node.listen): {error.strerror}"
            raise Refused("cannot_listen", message) from None
        notifier.starting("Recovering", _START_STEP_SECS)
        http = await stack.enter_async_context(Http())
        world = World(
            transport=udp,
            now_ns=time.time_ns,
            random=os.urandom,
            launcher=await stack.enter_async_context(_open_launcher(config, runner)),
            settler=MockSettler(),
            counters=counters,
            chain_at=rpc_chains(http),
            web=http.request,
            fetch_web=(await stack.enter_async_context(Http(MAX_RESULT_BYTES))).request,
        )
        node = await stack.enter_async_context(open_node(config, journal, world))

        reload_lock, modes = trio.Lock(), ModeKeeper()

        def watch_modes(current: Config) -> None:
            if not runner:  # The runner's user does not own the node's files.
                modes.watch(current)

        async def reload() -> None:
            async with reload_lock:
                with notifier.reloading():
                    if runner:
                        close_secrets(config.path)
                    new = load(config.path)
                    require_support(new)
                    if runner:
                        close_secrets(config.path, named_secrets(new))
                    await node.provider.check_settlement(new)
                    node.reconfigure(new)
                    logs.set_level(new.log_level)
                    watch_modes(new)
            log.info("reloaded %s", config.path)

        node.nursery.start_soon(logs.keep_reporting_dropped)
        await _start_paywall(node)
        await _start_operator_servers(node, udp.address, reload)
        watch_modes(config)
        node.nursery.start_soon(modes.run)
        log.info("node %d is ready on %s", config.identity.node_id, udp.address)
        if config.settlement == "mock":
            log.warning("settlement is mock: payments move no value")
        # The objects that are in use now live until the end, so the garbage collector can skip
        # them. A task leaves few reference cycles behind, so the collector seldom needs to run.
        gc.collect()
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        notifier.ready(_systemd_status(node))
        is_alive = partial(_journal_answers, journal)
        node.nursery.start_soon(notifier.feed_watchdog, is_alive, partial(_systemd_status, node))
        await _handle_signals(signals, node, notifier, reload)


async def _handle_signals(
    signals: AsyncIterator[int],
    node: Node,
    notifier: Notifier,
    reload: Callable[[], Awaitable[None]],
) -> None:
    """Reload on SIGHUP, and drain on SIGTERM or SIGINT. Return once the node has drained.

    A second signal to stop interrupts the tasks that are still running. Raises JournalUnavailable
    if the outcome of a task is lost because the journal would not take it.
    """
    hurry = trio.Event()
    unrecorded: list[Key] = []
    async with trio.open_nursery() as stopping:

        async def stop() -> None:
            unrecorded.extend(await node.provider.drain(hurry))
            stopping.cancel_scope.cancel()

        async for received in signals:
            if received == signal.SIGHUP:
                try:
                    await reload()
                except ConfigError as error:
                    log.error("the old config stays: %s", error)
            elif stopping.child_tasks:
                hurry.set()
            else:
                running = node.provider.running_tasks
                log.info("stopping; %d task(s) are running", running)
                notifier.stopping(f"Stopping: {running} task(s) running")
                stopping.start_soon(stop)
    if unrecorded:
        cause = node.journal.failure or "the journal did not answer"
        raise JournalUnavailable(
            f"the outcomes of {len(unrecorded)} task(s) could not be written to "
            f"{node.config.directory / layout.JOURNAL}: {cause}\n"
            "The log names the tasks. After the next start they are interrupted, and they are "
            "refunded once refund_unresolved_after_secs have passed.\n"
            "To refund them sooner:  tallynode task refund --unresolved"
        )
