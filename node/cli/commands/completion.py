"""The `completion` command. click writes the script, which runs tallynode to complete each word."""

import click

from tallynode.node.cli.support.invocation import Invocation, command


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
