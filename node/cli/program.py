"""The list of commands, and the one place where a failure becomes a message and an exit status.

To add commands, write a module with a COMMANDS list and name it in MODULES. Every run imports
every such module, so each imports what is slow inside the function that needs it.
"""

from contextlib import suppress
from itertools import takewhile

import click

from tallynode.client.failure import Exit, Failure
from tallynode.config import layout
from tallynode.node.cli import (
    backup,
    buy,
    completion,
    earnings,
    find,
    front_ends,
    import_net,
    invite,
    local,
    market,
    orders,
    peers,
    service,
    status,
    tasks,
    terminal,
    unresolved,
    wallet,
    watch,
)
from tallynode.node.cli.doctor import command as doctor
from tallynode.node.cli.invocation import Invocation
from tallynode.node.systemd.owner import become_owner

MODULES = (
    local,
    invite,
    status,
    peers,
    doctor,
    watch,
    earnings,
    completion,
    find,
    buy,
    orders,
    wallet,
    tasks,
    market,
    front_ends,
    unresolved,
    backup,
    import_net,
    service,
)


@click.group(
    commands=[command for module in MODULES for command in module.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "--config",
    metavar="FILE",
    envvar="TALLYNODE_CONFIG",
    default=layout.CONFIG,
    shell_complete=completion.files,
    help="The node's config file or directory. Default: $TALLYNODE_CONFIG, else ./node.toml.",
)
@click.version_option(package_name="tallynode", message="%(prog)s %(version)s")
@click.pass_obj
def tallynode(invocation: Invocation, config: str) -> None:
    """Sell and buy agent work on the Net mesh."""
    invocation.config_option = config
    source = click.get_current_context().get_parameter_source("config")
    invocation.config_was_typed = source is click.core.ParameterSource.COMMANDLINE
    if click.get_current_context().invoked_subcommand not in ("init", "service"):
        become_owner(invocation.directory)


def _attempt(arguments: list[str], invocation: Invocation) -> Failure | None:
    try:
        tallynode.main(arguments, "tallynode", standalone_mode=False, obj=invocation)
    except Failure as failure:
        return failure
    except click.exceptions.NoArgsIsHelpError as error:
        terminal.print_note(*error.format_message().splitlines(), "")
        return Failure("usage", "a command is missing", Exit.USAGE)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "tallynode"
        return Failure("usage", f"{error.format_message()}\nSee:  {path} --help", Exit.USAGE)
    except click.Abort:
        with suppress(OSError):
            invocation.answer(Failure("interrupted", "stopped by Ctrl-C").problem)
        raise KeyboardInterrupt from None
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return Failure("system_error", f"{where}{error.strerror or error}")
    except Exception as error:  # noqa: BLE001 - The boundary: it is reported, with no traceback.
        return Failure("internal_error", f"tallynode has a fault: {error!r}")
    return None


def run(arguments: list[str]) -> int:
    # A usage error can come before click has reached `--json`.
    invocation = Invocation(as_json="--json" in takewhile("--".__ne__, arguments))
    if (failure := _attempt(arguments, invocation)) is None:
        return 0
    # If either stream is closed, the exit status still tells.
    with suppress(OSError):
        terminal.print_error(failure.code, failure.detail)
    with suppress(OSError):
        invocation.answer(failure.problem)
    return failure.exit_status
