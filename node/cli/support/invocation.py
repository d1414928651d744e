"""One run of the command line: its node, its connection to the daemon, and its answer."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from tallynode.client.failure import Exit, Failure
from tallynode.config import layout
from tallynode.node.cli.support import terminal

if TYPE_CHECKING:
    from tallynode.client.blocking import Client
    from tallynode.client.connection import AdminClient

T = TypeVar("T")


class Invocation:
    """The options that apply to every command. A command gets this as its first argument."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.config_option = layout.CONFIG
        self.config_was_typed = False
        self.json_lines = False
        self._answered = False

    @cached_property
    def config_path(self) -> Path:
        path = Path(self.config_option).absolute()
        # A path that does not exist is taken for a directory. If it were taken for a config file, a
        # mistyped directory would reach the node in the parent directory.
        if os.path.isdir(path) or not (path.suffix == ".toml" or os.path.lexists(path)):
            return path / layout.CONFIG
        return path

    @property
    def directory(self) -> Path:
        return self.config_path.parent

    @cached_property
    def client(self) -> "Client":
        """The Python client. A command reports a lost daemon at once, and does not wait for it."""
        from tallynode.client.blocking import Client

        return Client(self.directory, reconnect_secs=0, start_command=self.command_line("run"))

    @cached_property
    def daemon(self) -> "AdminClient":
        """One of the client's connections alone, which is quicker to import than all of it."""
        from tallynode.client.connection import AdminClient

        return AdminClient(self.directory / layout.ADMIN_SOCKET, self.command_line("run"))

    def command_line(self, command: str, *arguments: str) -> str:
        """Write out a command for the same node, ready to be pasted into the user's shell."""
        config = ["--config", self.config_option] if self.config_was_typed else []
        dashes = ["--"] if any(word.startswith("-") for word in arguments) else []
        return shlex.join(["tallynode", *config, *command.split(), *dashes, *arguments])

    def answer(self, value: T, describe: Callable[[T], Iterable[str]] | None = None) -> None:
        """Print `value` as JSON with --json, or else the lines that `describe` makes of it.

        --json promises one value, so only the first call prints anything.
        """
        if self._answered:
            return
        self._answered = True
        if self.as_json:
            terminal.print_json(value, one_line=self.json_lines)
        elif describe:
            terminal.print_lines(describe(value))

    def answer_nothing(self) -> None:
        """Keep a later failure from printing a JSON value."""
        self._answered = True


def _set_json(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.obj.as_json = value


def command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that takes `--json`, from a function that takes the Invocation first."""

    def decorate(function: Callable[..., None]) -> click.Command:
        json_option = click.option(
            "--json",
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=_set_json,
            help="Print one JSON value.",
        )
        return json_option(click.command(name)(click.pass_obj(function)))

    return decorate


def interrupted() -> Failure:
    return Failure("interrupted", "stopped by Ctrl-C")


@contextmanager
def local_failures() -> Iterator[None]:
    """Give the errors of a command that opens the node's files their codes and exit statuses."""
    from tallynode.config.errors import ConfigError
    from tallynode.journal.errors import JournalLocked, JournalUnavailable, JournalUnusable
    from tallynode.node.support.errors import Refused

    try:
        yield
    except ConfigError as error:
        raise Failure("bad_config", str(error), Exit.BAD_CONFIG) from None
    except JournalLocked as error:
        raise Failure("journal_locked", str(error), Exit.JOURNAL_LOCKED) from None
    except JournalUnusable as error:
        raise Failure("journal_unusable", str(error), Exit.JOURNAL_UNUSABLE) from None
    except JournalUnavailable as error:
        raise Failure("journal_unavailable", str(error)) from None
    except Refused as error:
        raise Failure(error.code, str(error)) from None
