"""The options that the market commands share, and their calls to the daemon."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import click
from msgspec.structs import replace

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import at_option, text
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.wire.admin.endpoint import Endpoint, ReplyT, RequestT
from tallynode.wire.admin.market import IN_USE, INFO, MarketOperation, ParamsT
from tallynode.wire.admin.market_requests import MAX_WORK_SECS, RANDOM_KEY_BYTES, Request
from tallynode.wire.admin.market_views import Info
from tallynode.wire.payments import units

if TYPE_CHECKING:
    from tallynode.client.connection import PendingCall

# A peer's market could send a list that never ends, so such lists have limits.
MAX_REMOTE_PAGES = 10_000
MAX_REMOTE_BYTES = 256 << 20

# After a failure with one of these codes, a write may or may not have taken effect.
_IN_DOUBT = ("outcome_unknown", "daemon_lost", "bad_reply", "journal_unavailable", "internal_error")


SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _duration(value: str) -> int:
    written = re.fullmatch("([0-9]{1,9}) ?([dhms]?)", value)
    seconds = int(written[1]) * SECONDS_IN[written[2] or "s"] if written else 0
    if not 0 < seconds <= MAX_WORK_SECS:
        raise click.BadParameter("write a time from 1s to 365d, such as 90m, 12h or 3d")
    return seconds


deadline_option = click.option(
    "--deadline",
    "work_secs",
    type=_duration,
    metavar="TIME",
    help="How long the work may take from its approval, such as 12h or 3d.",
)


class _Page(Protocol):
    next: str | None


PageT = TypeVar("PageT", bound=_Page)


class MarketClient:
    """Calls the market that --at names, as the profile that --as names, with the key of --key."""

    def __init__(
        self,
        invocation: Invocation,
        actor: str | None,
        at: str | None,
        key: str | None,
        is_local: bool = False,
    ) -> None:
        self.invocation = invocation
        self.answer = invocation.answer
        self.actor = actor  # None means the operator.
        self.at = at  # None means this node's own market.
        self._is_local = is_local  # The command must ignore what `market use` has remembered.
        self.key_is_new = key is None
        # The command makes the idempotency key, so that the user learns it even if the daemon dies.
        self.key = os.urandom(RANDOM_KEY_BYTES).hex() if key is None else key

    @property
    def profile(self) -> str:
        """The actor of a command that requires --as."""
        if self.actor is None:
            raise click.UsageError("Give --as NAME, or choose a profile with `market use`.")
        return self.actor

    @property
    def viewer(self) -> str | None:
        """The actor of a command that the operator may run without --as, on its own market."""
        return self.actor if self.at is None else self.profile

    @cached_property
    def info(self) -> Info:
        return self.read(INFO, Request())

    def command_line(self, verb: str, *arguments: str) -> str:
        """Write out a command for the same market and the same profile."""
        given = {"--as": self.actor, "--at": self.at}
        options = [f"{name}={value}" for name, value in given.items() if value is not None]
        options += ["--local"] * self._is_local
        line = self.invocation.command_line(f"market {verb}", *arguments)
        head, dashes, tail = line.partition(" -- ")
        return " ".join([head, *map(shlex.quote, options)]) + dashes + tail

    def read(self, operation: MarketOperation[ParamsT, ReplyT], params: ParamsT) -> ReplyT:
        return self.finish_read(self.begin_read(operation, params))

    def begin_read(
        self, operation: MarketOperation[ParamsT, ReplyT], params: ParamsT
    ) -> "PendingCall[ReplyT]":
        return self.invocation.daemon.begin(operation.endpoint, operation.request(params, self.at))

    def finish_read(self, call: "PendingCall[ReplyT]") -> ReplyT:
        try:
            return self.invocation.daemon.wait(call)
        except Failure as failure:
            self._sanitize(failure)
            raise

    def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Make a request that needs no idempotency key."""
        return self.finish_read(self.invocation.daemon.begin(endpoint, request))

    def pages(self, operation: MarketOperation[ParamsT, PageT], params: ParamsT) -> Iterator[PageT]:
        cursors: set[str] = set()
        total_bytes = 0
        while True:
            call = self.begin_read(operation, params)
            yield (page := self.finish_read(call))
            if page.next is None:
                return
            total_bytes += len(call.body())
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

        The decimals come from this node's list of assets. If they came from the market, a dishonest
        market could multiply a payment.
        """
        if written.isdigit():
            return written
        if self.info.symbol is None or self.info.decimals is None:
            raise click.UsageError(
                "This market does not use a well-known token; write atomic units."
            )
        try:
            return str(units.parse(written, self.info.symbol, self.info.decimals))
        except ValueError as error:
            raise click.UsageError(f"The amount {written} {error}.") from None

    def money(self, atomic: str) -> str:
        """Format an amount in the token's units, if this node knows the market's token."""
        try:
            info = self.info
        except Failure:  # A write has succeeded, and its answer must still be printed.
            self.info = info = Info(None, None, None)
        is_number = re.fullmatch("-?[0-9]{1,64}", atomic)  # A peer's market may send anything.
        is_mock = (info.network or "").startswith("mock:")  # Mock money is shown in atomic units.
        if info.symbol is None or info.decimals is None or is_mock or not is_number:
            return atomic
        return units.show(int(atomic), info.symbol, info.decimals)

    def _sanitize(self, failure: Failure) -> None:
        """Keep a peer's refusal from adding lines to the message, or choosing the exit status."""
        if self.at is not None and failure.exit_status is not Exit.NO_DAEMON:
            failure.detail, failure.exit_status = terminal.escape(failure.detail), Exit.FAILED


def market_command(
    name: str,
    *,
    profile: Literal["required", "optional"] | None = "required",
    writes: bool = False,
    for_operator: bool = False,
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command from a function that takes a MarketClient first.

    Every such command takes --at. It takes --as unless `profile` is None, and --key if it `writes`.
    The defaults of --at and --as come from `market use`, unless the command is `for_operator`.
    """

    def decorate(function: Callable[..., None]) -> click.Command:
        @command(name)
        @wraps(function)
        def run(
            invocation: Invocation,
            at: str | None,
            actor: str | None = None,
            key: str | None = None,
            local: bool = False,
            **arguments: object,
        ) -> None:
            if local and at is not None:
                raise click.UsageError("Give --at PEER or --local, not both.")
            if not (local or for_operator) and (at is None or (profile and actor is None)):
                in_use = invocation.daemon.call(IN_USE)
                if at in (None, in_use.at):
                    at, actor = in_use.at, in_use.actor if actor is None else actor
            function(MarketClient(invocation, actor, at, key, local), **arguments)

        def option(*names: str, **settings: Any) -> None:
            click.option(*names, type=text, **settings)(run)

        if profile is not None:
            needed = " It is needed unless `market use` has one." * (profile == "required")
            option("--as", "actor", metavar="NAME", help=f"Act as this profile.{needed}")
        at_option(run)
        click.option("--local", is_flag=True, help="Ignore what `market use` has remembered.")(run)
        if writes:
            option("--key", metavar="KEY", help="Requests that have the same key act only once.")
        return run

    return decorate
