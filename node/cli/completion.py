"""Shell completion. click writes the scripts, and they ask the program about each word."""

import re
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.invocation import Invocation, command

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def files(_: click.Context, __: click.Parameter, begun: str) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    return [CompletionItem(begun, type="file")]


def peers(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    invocation = Invocation(as_json=False)
    invocation.config_option = context.find_root().params["config"] or invocation.config_option
    try:
        names = [peer["name"] or "" for peer in invocation.daemon.get("/v1/status")["peers"]]
    except Failure:
        return []
    # bash puts a completion on the command line unquoted.
    return [name for name in names if name.startswith(begun) and re.fullmatch(r"[\w.-]+", name)]


@command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(invocation: Invocation, shell: str) -> None:
    """Print the script that completes commands in a shell.

    \b
    In ~/.bashrc:                   eval "$(tallynode completion bash)"
    In ~/.zshrc, after compinit:    eval "$(tallynode completion zsh)"
    In ~/.config/fish/config.fish:  tallynode completion fish | source
    """
    from click.shell_completion import BashComplete, FishComplete, ZshComplete

    writer = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    program = click.get_current_context().find_root().command
    script = writer(program, {}, "tallynode", "_TALLYNODE_COMPLETE").source()
    invocation.answer({"script": script})
    if not invocation.as_json:
        click.echo(script)


COMMANDS = [completion]
