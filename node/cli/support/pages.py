"""Prints a list that the daemon gives in pages, without holding more than one page."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import click
from msgspec.structs import replace

from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.invocation import Invocation
from tallynode.wire.admin.endpoint import Endpoint

PAGE = 500
DEFAULT_SHOWN = 1000  # Without --json, a list ends here unless --limit says otherwise.


class _Page(Protocol):
    next: str | None


PageT = TypeVar("PageT", bound=_Page)

limit_option = click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"List at most this many. Default: {DEFAULT_SHOWN}, or all with --json.",
)
after_option = click.option(
    "--after",
    type=click.IntRange(0, 2**63 - 1),
    default=0,
    metavar="CURSOR",
    help="Continue a list that was cut short.",
)


class Pages(Generic[PageT]):
    """The pages of one list. Afterwards, `next` is the cursor of what `limit` has left out."""

    def __init__(
        self,
        invocation: Invocation,
        endpoint: Endpoint[Any, PageT],
        request: Any,  # A struct with the fields `after` and `limit`.
        size_of: Callable[[PageT], int],
        limit: int | None,
    ) -> None:
        self._call = partial(invocation.daemon.call, endpoint)
        self._request = request
        self._size_of = size_of
        self._limit = limit
        self.next: str | None = None

    def __iter__(self) -> Iterator[PageT]:
        request, left = self._request, self._limit
        while left is None or left > 0:
            page = self._call(replace(request, limit=min(PAGE, left or PAGE)))
            self.next = page.next
            yield page
            if page.next is None:
                return
            request = replace(request, after=type(request.after)(page.next))
            left = None if left is None else left - self._size_of(page)

    def print_hint(self) -> None:
        if self.next is not None:
            terminal.print_note(f"There may be more. To continue, add:  --after {self.next}")


def shown(invocation: Invocation, limit: int | None) -> int | None:
    """Return how many items to list, given the value of --limit."""
    return limit or (None if invocation.as_json else DEFAULT_SHOWN)


class JsonArray:
    """Prints a JSON array, a few items at a time. `before` is printed in front of the array."""

    def __init__(self, invocation: Invocation, before: str = "") -> None:
        self._invocation = invocation
        self._opening: str | None = f"{before}["

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self._print(self._opening or ", ", ", ".join(map(terminal.json_text, items)))

    def close(self, after: str = "\n") -> None:
        self._print(self._opening or "", f"]{after}")

    def _print(self, *texts: str) -> None:
        # A failure from here on must not print a second JSON value inside this one.
        self._invocation.answer_nothing()
        self._opening = None
        terminal.print_raw("".join(texts))
