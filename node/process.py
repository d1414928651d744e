"""The daemon as a process: the real world, signals, the log and systemd."""

import gc
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from pathlib import Path

import trio

from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.config.model import Config
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.thread import AdaptiveCommitter, in_thread
from tallynode.node.admin.api import start_admin
from tallynode.node.admin.http.server import AdminSocketError
from tallynode.node.chain.http import Http
from tallynode.node.chain.rpc import rpc_chains
from tallynode.node.daemon import Node, World, open_node, own_journal
from tallynode.node.executors.launcher import Launcher
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.runner.client import open_remote_launcher
from tallynode.node.mesh.udp import open_udp
from tallynode.node.recovery.offline import check
from tallynode.node.settlement.settler import MockSettler
from tallynode.node.support import logs, watchdog
from tallynode.node.support.errors import Refused
from tallynode.node.support.sd_notify import Notifier
from tallynode.node.systemd.secrets import close_secrets, payment_secrets

log = logging.getLogger(__name__)

# What may stop the start, and is then the operator's to read without a traceback.
_EXPLAINED = (AdminSocketError, ConfigError, JournalUnavailable, Refused)
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# How long systemd is asked to wait. Asked once for each step, so that a hang still ends.
_START_STEP_SECS = 600
_STOP_MARGIN_SECS = 60
_ALLOCATIONS_PER_COLLECTION = 20_000


def run(config_path: Path) -> None:
    config = check(config_path)
    logs.configure(config.log_level)
    try:
        trio.run(_serve, config, Notifier(), os.environ.get("TALLYNODE_RUNNER"))
    except* _EXPLAINED as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def _open_launcher(config: Config, runner: str | None) -> AbstractAsyncContextManager[Launcher]:
    if not runner:
        return open_local_launcher(config.directory)
    close_secrets(config.path, payment_secrets(config))
    return open_remote_launcher(runner)


def _status(node: Node) -> str:
    connected = sum(peer.connected for peer in node.mesh.peers())
    load = f"{node.provider.running_tasks} task(s) running, {connected} peer(s) connected"
    state = "Stopping" if node.provider.stopping else "Ready"
    return f"{state}: {node.journal.failure or load}"


async def _serve(config: Config, notifier: Notifier, runner: str | None) -> None:
    counters: Counter[str] = Counter()
    async with AsyncExitStack() as stack:
        # The receiver passes on what is left unread when it closes, which must not kill us.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signals = stack.enter_context(trio.open_signal_receiver(*_SIGNALS))
        notifier.starting("Opening the journal", _START_STEP_SECS)
        journal = stack.enter_context(own_journal(config, in_thread, AdaptiveCommitter().run))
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
        )
        node = await stack.enter_async_context(open_node(config, journal, world))

        one_at_a_time = trio.Lock()

        async def reload() -> None:
            async with one_at_a_time:
                with notifier.reloading():
                    if runner:
                        close_secrets(config.path)
                    new = load(config.path)
                    if runner:
                        close_secrets(config.path, payment_secrets(new))
                    await node.provider.check_settlement(new)
                    node.reconfigure(new)
                    logs.set_level(new.log_level)
            log.info("reloaded %s", config.path)

        await start_admin(node, udp.address, reload)
        log.info("node %d is ready on %s", config.identity.node_id, udp.address)
        if config.settlement == "mock":
            log.warning("settlement is mock: payments move no value")
        # What the start made lives for ever. A task leaves few cycles, so look for them seldom.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        notifier.ready(_status(node))
        is_alive = partial(watchdog.writer_answers, journal)
        node.nursery.start_soon(watchdog.feed, notifier, is_alive, partial(_status, node))
        await _obey(signals, node, notifier, reload)


async def _obey(
    signals: AsyncIterator[int],
    node: Node,
    notifier: Notifier,
    reload: Callable[[], Awaitable[None]],
) -> None:
    """Returns once the node has drained."""
    hurry = trio.Event()
    async with trio.open_nursery() as stopping:

        async def stop() -> None:
            await node.provider.drain(hurry)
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
                patience = node.config.stop_timeout_secs + _STOP_MARGIN_SECS
                notifier.stopping(f"Stopping: {running} task(s) running", patience)
                stopping.start_soon(stop)
