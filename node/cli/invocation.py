"""What every command shares: its node, its daemon, `--json`, and the kinds of argument."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tallynode.client.failure import Exit, Failure
from tallynode.config import layout
from tallynode.node.cli import terminal

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient

# What the admin socket takes in one request. A service's own limit is far lower.
MAX_PROMPT_BYTES = 1 << 20


class Invocation:
    """One run of the command line."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.config_option = layout.CONFIG
        self.config_was_typed = False
        self.json_lines = False
        self._answered = False

    @cached_property
    def config_path(self) -> Path:
        path = Path(self.config_option).absolute()
        # A mistyped directory must not pass for a file of the node above it.
        if os.path.isdir(path) or not (path.suffix == ".toml" or os.path.lexists(path)):
            return path / layout.CONFIG
        return path

    @property
    def directory(self) -> Path:
        return self.config_path.parent

    @cached_property
    def daemon(self) -> "AdminClient":
        from tallynode.client.connection import AdminClient

        return AdminClient(self.directory / layout.ADMIN_SOCKET, self.spell("run"))

    def spell(self, command: str, *arguments: str) -> str:
        """A command for this same node, as it can be pasted into the shell that ran this one."""
        config = ["--config", self.config_option] if self.config_was_typed else []
        dashes = ["--"] if any(word.startswith("-") for word in arguments) else []
        return shlex.join(["tallynode", *config, *command.split(), *dashes, *arguments])

    def answer(self, value: Any, readable: Callable[[Any], Iterable[str]] | None = None) -> None:
        """Print the command's one value. Once it has, a failure adds no second one."""
        if self._answered:
            return
        self._answered = True
        if self.as_json:
            terminal.print_json(value, one_line=self.json_lines)
        elif readable:
            terminal.print_lines(readable(value))

    def answer_nothing(self) -> None:
        self._answered = True


def _set_json(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.obj.as_json = value


def command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that takes `--json`, from a function that takes the Invocation first."""

    def decorate(function: Callable[..., None]) -> click.Command:
        made = click.command(name)(click.pass_obj(function))
        return click.option(
            "--json",
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=_set_json,
            help="Print one JSON value.",
        )(made)

    return decorate


def text(value: str) -> str:
    """The type of an argument that is sent to the daemon."""
    try:
        value.encode()
    except UnicodeError:
        raise click.BadParameter("it is not UTF-8") from None
    return value


def read_prompt(argument: str, limit: int = MAX_PROMPT_BYTES) -> str:
    if argument != "-":
        return argument
    try:
        with open(0, "rb", closefd=False) as stdin:
            data = stdin.read(limit + 1)
    except OSError as error:
        raise Failure("bad_prompt", f"standard input cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise Failure("bad_prompt", f"standard input holds more than {limit} bytes")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise Failure("bad_prompt", f"standard input is not UTF-8 at byte {error.start}") from None


@contextmanager
def local_failures() -> Iterator[None]:
    """Turn the errors of a command that opens the node's files itself into a Failure."""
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
