"""The options that the market commands share, and their calls to the daemon."""

import os
import shlex
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Literal, Protocol, TypeVar

import click
from msgspec.structs import replace

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import complete_peer, text
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.wire.admin.endpoint import Endpoint, ReplyT, RequestT
from tallynode.wire.admin.market import INFO, MarketOperation, ParamsT
from tallynode.wire.admin.market_requests import Request

KEY_BYTES = 16
# A peer's market could send a list that never ends, so such lists have limits.
MAX_REMOTE_PAGES = 10_000
MAX_REMOTE_BYTES = 256 << 20

# After a failure with one of these codes, a write may or may not have taken effect.
_IN_DOUBT = ("outcome_unknown", "daemon_lost", "bad_reply", "journal_unavailable", "internal_error")


class _Page(Protocol):
    next: str | None


PageT = TypeVar("PageT", bound=_Page)


class MarketClient:
    """Calls the market that --at names, as the profile that --as names, with the key of --key."""

    def __init__(
        self, invocation: Invocation, actor: str | None, at: str | None, key: str | None
    ) -> None:
        self.invocation = invocation
        self.answer = invocation.answer
        self.actor = actor  # None means the operator.
        self.at = at  # None means this node's own market.
        self.key_is_new = key is None
        # The command makes the idempotency key, so that the user learns it even if the daemon dies.
        self.key = os.urandom(KEY_BYTES).hex() if key is None else key

    @property
    def profile(self) -> str:
        """The actor of a command that requires --as."""
        if self.actor is None:
            raise click.UsageError("Give --as NAME.")
        return self.actor

    def command_line(self, verb: str, *arguments: str) -> str:
        """Write out a command for the same market and the same profile."""
        given = {"--as": self.actor, "--at": self.at}
        options = [f"{name}={value}" for name, value in given.items() if value is not None]
        line = self.invocation.command_line(f"market {verb}", *arguments)
        head, dashes, tail = line.partition(" -- ")
        return " ".join([head, *map(shlex.quote, options)]) + dashes + tail

    def read(self, operation: MarketOperation[ParamsT, ReplyT], params: ParamsT) -> ReplyT:
        return self._read(operation, params)[0]

    def pages(self, operation: MarketOperation[ParamsT, PageT], params: ParamsT) -> Iterator[PageT]:
        cursors: set[str] = set()
        total_bytes = 0
        while True:
            page, size = self._read(operation, params)
            yield page
            if page.next is None:
                return
            total_bytes += size
            too_long = len(cursors) + 1 >= MAX_REMOTE_PAGES or total_bytes > MAX_REMOTE_BYTES
            if self.at is not None and (page.next in cursors or too_long):
                limit = f"{MAX_REMOTE_PAGES} pages and {MAX_REMOTE_BYTES >> 20} MiB"
                raise Failure("bad_reply", f"the market's list does not end within {limit}")
            cursors.add(page.next)
            params = replace(params, after=page.next)

    def write(self, operation: MarketOperation[ParamsT, ReplyT], params: ParamsT) -> ReplyT:
        return self.send_write(operation.endpoint, operation.request(params, self.at, self.key))

    def send_write(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Send a request that carries `self.key`. After an unknown outcome, say how to retry."""
        daemon = self.invocation.daemon
        how_to_repeat = (
            f"To repeat the request without acting twice, add --key={shlex.quote(self.key)}"
        )
        try:
            return daemon.call(endpoint, request)
        except KeyboardInterrupt:
            terminal.print_note("", "The request may or may not have taken effect.", how_to_repeat)
            raise
        except Failure as failure:
            self._sanitize(failure)
            if failure.code in _IN_DOUBT:
                failure.detail += f"\n{how_to_repeat}"
                failure.problem["key"] = self.key
            raise

    def atomic(self, written: str) -> str:
        """Convert an amount such as "0.25 USDC" to atomic units.

        The decimals come from tallynode's own list of tokens. If they came from the market, a
        dishonest market could multiply a payment.
        """
        if written.isdigit():
            return written
        from tallynode.config.tokens import KNOWN
        from tallynode.wire.payments import units

        info = self.read(INFO, Request())
        if (token := KNOWN.find(info.network or "", info.asset or "")) is None:
            raise click.UsageError(
                "This market does not use a well-known token; write atomic units."
            )
        try:
            return str(units.parse(written, token.symbol, token.decimals))
        except ValueError as error:
            raise click.UsageError(f"The amount {written} {error}.") from None

    def _read(
        self, operation: MarketOperation[ParamsT, ReplyT], params: ParamsT
    ) -> tuple[ReplyT, int]:
        """Return the reply, and its size in bytes."""
        daemon = self.invocation.daemon
        try:
            call = daemon.begin(operation.endpoint, operation.request(params, self.at))
            return daemon.wait(call), len(call.body())
        except Failure as failure:
            self._sanitize(failure)
            raise

    def _sanitize(self, failure: Failure) -> None:
        """Keep a peer's refusal from adding lines to the message, or choosing the exit status."""
        if self.at is not None and failure.exit_status is not Exit.NO_DAEMON:
            failure.detail, failure.exit_status = terminal.escape(failure.detail), Exit.FAILED


def market_command(
    name: str, *, profile: Literal["required", "optional"] | None = "required", writes: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command from a function that takes a MarketClient first.

    Every such command takes --at. It takes --as unless `profile` is None, and --key if it `writes`.
    """

    def decorate(function: Callable[..., None]) -> click.Command:
        @command(name)
        @wraps(function)
        def run(
            invocation: Invocation,
            at: str | None,
            actor: str | None = None,
            key: str | None = None,
            **arguments: object,
        ) -> None:
            function(MarketClient(invocation, actor, at, key), **arguments)

        def option(*names: str, **settings: Any) -> None:
            click.option(*names, type=text, **settings)(run)

        if profile is not None:
            required = profile == "required"
            option("--as", "actor", metavar="NAME", required=required, help="Act as this profile.")
        option("--at", metavar="PEER", shell_complete=complete_peer, help="Use a peer's market.")
        if writes:
            option("--key", metavar="KEY", help="Requests that have the same key act only once.")
        return run

    return decorate
