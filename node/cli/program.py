"""The list of commands, and the one place where a failure becomes a message and an exit status.

To add a command, write it in `commands/` and add a line to `COMMANDS`. A run imports only the
module of the chosen command. That module should import anything slow, such as trio or the journal,
inside the function that needs it, so that `--help` and usage errors stay fast.
"""

from contextlib import suppress
from importlib import import_module
from itertools import takewhile

import click

from tallynode.client.failure import Exit, Failure
from tallynode.config import layout
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import complete_file
from tallynode.node.cli.support.invocation import Invocation, interrupted
from tallynode.node.systemd.owner import become_owner

# Each command's name, its "module:attribute" under `commands/`, and its line in `tallynode --help`.
COMMANDS = {
    "backup": ("backup:backup", "Write a consistent copy of the journal."),
    "buy": ("buy.command:buy", "Buy a task, or a file of tasks, and print the result."),
    "check": ("init:check", "Validate the config."),
    "completion": ("completion:completion", "Print a shell's script for completing commands."),
    "console": ("console:console_group", "Sign in to the web console."),
    "describe": ("find:describe", "List what a peer sells."),
    "doctor": ("doctor.command:doctor", "Check the node and its host, and say what to fix."),
    "earnings": ("reports:earnings", "Report sales and refunds by day and service."),
    "fetch": ("fetch:fetch", "Buy from an x402 server on the web, and print the body."),
    "find": ("find:find", "List or search the services on the mesh, cheapest first."),
    "gateway": ("gateway:gateway", "Serve mesh services as the skills of a standard A2A agent."),
    "id": ("init:show_id", "Print the node's identity, as a block for a peer's config."),
    "import": ("import_net:import_net", "Import the tasks, payments and orders of a Net node."),
    "init": ("init:init", "Make a node's directory, keys, journal and config."),
    "invite": ("invite:invite", "Print a secret invitation with which another node can join."),
    "join": ("join.command:join", "Add the node that made an invitation as a peer."),
    "market": ("market:market", "Hire, post listings and review work."),
    "mcp": ("mcp:mcp", "Serve tools for buying and for the market over MCP."),
    "member": ("member:member_group", "List, confirm and remove the mesh's members."),
    "mesh": ("member:mesh_group", "Rotate the mesh key, or name the mesh's owner."),
    "order": ("order:order_group", "Buy step by step, and manage what this node bought."),
    "peers": ("peers:peers", "List each link with its path, round trip, loss and trust."),
    "ping": ("peers:ping", "Time the link to a peer, or say at which step linking fails."),
    "prepaid": ("prepaid:prepaid_group", "List and withdraw prepaid balances."),
    "reload": ("run:reload", "Apply a changed config to the running daemon."),
    "restore": ("backup:restore", "Replace the journal with a backup."),
    "run": ("run:run", "Run the daemon in the foreground."),
    "service": ("service:service_group", "Run the node under systemd."),
    "spend": ("reports:spend", "Report purchases and refunds by day, provider and service."),
    "status": ("status:show_status", "Show the running node on one screen."),
    "task": ("task:task_group", "Manage the tasks that this node sold."),
    "try": ("try_service:try_service", "Run one of this node's services once, with no sale."),
    "unpin": ("peers:unpin", "Forget the level of trust that a peer has proved."),
    "unresolved": ("unresolved:unresolved", "List the payments and tasks that need a decision."),
    "verify": ("backup:verify", "Check that the journal is consistent."),
    "wallet": ("wallet:show_wallet", "Show the wallet's address and balances."),
    "watch": ("watch:watch", "Follow sales and purchases as they happen."),
}


def load_command(name: str) -> click.Command:
    module, attribute = COMMANDS[name][0].split(":")
    loaded: click.Command = getattr(import_module(f"{__package__}.commands.{module}"), attribute)
    return loaded


class _LazyGroup(click.Group):
    """Lists placeholders in help and completion, and imports a command only when it is chosen."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, _, remaining = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, remaining


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, (_, summary) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "--config",
    metavar="FILE",
    envvar="TALLYNODE_CONFIG",
    default=layout.CONFIG,
    shell_complete=complete_file,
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


def _run_command(arguments: list[str], invocation: Invocation) -> Failure | None:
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
            invocation.answer(interrupted().problem)
        raise KeyboardInterrupt from None
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return Failure("system_error", f"{where}{error.strerror or error}")
    except Exception as error:  # noqa: BLE001 - A bug is reported like any failure.
        return Failure("internal_error", f"tallynode has a fault: {error!r}")
    return None


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit status."""
    # A usage error can come before click has reached `--json`.
    invocation = Invocation(as_json="--json" in takewhile("--".__ne__, arguments))
    if (failure := _run_command(arguments, invocation)) is None:
        return 0
    # If either stream is closed, the exit status still reports the failure.
    with suppress(OSError):
        terminal.print_error(failure.code, failure.detail)
    with suppress(OSError):
        invocation.answer(failure.problem)
    return failure.exit_status
