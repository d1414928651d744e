"""The options that market commands share, and their way to the daemon."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import click

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli import completion, terminal
from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.wire.payments import units

KEY_BYTES = 16
# A peer's market could make a list go on for ever.
MAX_REMOTE_PAGES = 10_000
MAX_REMOTE_BYTES = 256 << 20

_AMOUNTS = {"amount", "price", "split"}
_IN_DOUBT = ("outcome_unknown", "daemon_lost", "journal_unavailable", "internal_error")


class Door:
    """One market, as one viewer."""

    def __init__(
        self, invocation: Invocation, actor: str | None, at: str | None, key: str | None
    ) -> None:
        self.invocation = invocation
        self.answer = invocation.answer
        self.actor = actor
        self.at = at
        self.key_is_new = key is None
        # Made here, not in the daemon, so that it is known even if the daemon dies.
        self.key = os.urandom(KEY_BYTES).hex() if key is None else key

    def spell(self, verb: str, *arguments: str) -> str:
        """A command for the same market and viewer."""
        given = {"--as": self.actor, "--at": self.at}
        options = [f"{name}={value}" for name, value in given.items() if value is not None]
        spelled = self.invocation.spell(f"market {verb}", *arguments)
        head, dashes, tail = spelled.partition(" -- ")
        return " ".join([head, *map(shlex.quote, options)]) + dashes + tail

    def read(self, operation: str, **fields: object) -> Any:
        return json.loads(self._get(operation, fields))

    def pages(self, operation: str, **fields: object) -> Iterator[Record]:
        cursors: set[str] = set()
        size = 0
        while True:
            data = self._get(operation, fields)
            yield (page := json.loads(data))
            if (after := page["next"]) is None:
                return
            size += len(data)
            too_much = len(cursors) + 1 >= MAX_REMOTE_PAGES or size > MAX_REMOTE_BYTES
            if self.at is not None and (after in cursors or too_much):
                limit = f"{MAX_REMOTE_PAGES} pages and {MAX_REMOTE_BYTES >> 20} MiB"
                raise Failure("bad_reply", f"the market's list does not end within {limit}")
            cursors.add(after)
            fields["after"] = after

    def items(self, operation: str, **fields: object) -> list[Record]:
        return [item for page in self.pages(operation, **fields) for item in page["items"]]

    def write(self, operation: str, **fields: object) -> Any:
        daemon = self.invocation.daemon
        again = f"To repeat it, never acting twice, add --key={shlex.quote(self.key)}"
        for name in fields.keys() & _AMOUNTS:
            if isinstance(written := fields[name], str) and not written.isdigit():
                fields[name] = self._atomic(written)
        try:
            return daemon.post(f"/v1/market/{operation}", **self._with(fields), key=self.key)
        except KeyboardInterrupt:
            terminal.print_note("", "The request may or may not have taken effect.", again)
            raise
        except Failure as failure:
            self._tame(failure)
            if failure.code in _IN_DOUBT:
                failure.detail += f"\n{again}"
                failure.problem["key"] = self.key
            raise

    def _atomic(self, written: str) -> str:
        """By our own table of tokens: a peer's word for the decimals could multiply a payment."""
        from tallynode.config.tokens import KNOWN

        market = self.read("info", **{"as": None})
        if (token := KNOWN.find(market["network"] or "", market["asset"] or "")) is None:
            raise click.UsageError("This market is in no well-known token; write atomic units.")
        try:
            return str(units.parse(written, token.symbol, token.decimals))
        except ValueError as error:
            raise click.UsageError(f"The amount {written} {error}.") from None

    def _with(self, fields: Record) -> Record:
        every = {"as": self.actor, "at": self.at, **fields}
        return {name: value for name, value in every.items() if value is not None}

    def _get(self, operation: str, fields: Record) -> bytes:
        daemon = self.invocation.daemon
        query = {name: str(value) for name, value in self._with(fields).items()}
        try:
            return daemon.get_bytes(f"/v1/market/{operation}", **query)
        except Failure as failure:
            self._tame(failure)
            raise

    def _tame(self, failure: Failure) -> None:
        """A peer's refusal adds no lines of its own, and does not choose our exit status."""
        if self.at is not None and failure.exit_status is not Exit.NO_DAEMON:
            failure.detail, failure.exit_status = terminal.escape(failure.detail), Exit.FAILED


def market_command(
    name: str, *, profile: str | None = "required", writes: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command from a function that takes a Door. `profile` may be "optional" or None."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def run(
            invocation: Invocation,
            at: str | None,
            actor: str | None = None,
            key: str | None = None,
            **rest: object,
        ) -> None:
            function(Door(invocation, actor, at, key), **rest)

        def option(*names: str, **settings: Any) -> None:
            click.option(*names, type=text, **settings)(made)

        made = command(name)(run)
        if profile is not None:
            needed = profile == "required"
            option("--as", "actor", metavar="NAME", required=needed, help="Act as this profile.")
        option("--at", metavar="PEER", shell_complete=completion.peers, help="Use a peer's market.")
        if writes:
            option("--key", metavar="KEY", help="A request that repeats a key acts only once.")
        return made

    return decorate
