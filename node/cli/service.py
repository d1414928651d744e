"""Commands for systemd: service install, and the runner that the units start."""

import sys
from pathlib import Path

import click

from tallynode.node.cli import terminal
from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import Invocation, command, local_failures
from tallynode.node.cli.local import DEFAULT_LISTEN


def _next_steps(made: Record) -> list[str]:
    directory, unit = made["directory"], made["unit"]
    node = "Made a new node in" if made["new"] else "Kept the node in"
    return [
        f"Installed {unit}. {node} {directory}.",
        "",
        *terminal.fields(
            ("Add services and peers to", f"{directory}/node.toml"),
            ("Check them", f"sudo tallynode --config {directory} check"),
            ("Start it, now and at boot", f"sudo systemctl enable --now {unit}"),
            ("After an upgrade", f"sudo systemctl restart {unit}"),
        ),
    ]


@command("install")
@click.option("--name", metavar="NAME", help="Install a further node, as tallynode@NAME.")
@click.option(
    "--root",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Install into this directory tree, such as an image, and not into this host.",
)
def install(invocation: Invocation, name: str | None, root: Path | None) -> None:
    """Write the systemd units, and make the users and the node if absent.

    It overwrites no key, journal or config, and starts nothing.
    """
    from tallynode.config.hosting import NAME, Hosting
    from tallynode.node.systemd import install as installer

    if name is not None and not NAME.fullmatch(name):
        raise click.BadParameter(
            "use up to 21 lower-case letters, digits, - and _, starting with a letter or digit",
            param_hint="--name",
        )
    hosting = Hosting(name)
    with local_failures():
        made = installer.install(hosting, Path(sys.argv[0]).resolve(), root, DEFAULT_LISTEN)
    if made.warning:
        terminal.print_note(f"warning: {made.warning}")
    invocation.answer(
        {"unit": hosting.unit, "directory": str(made.directory), "new": made.is_new}, _next_steps
    )


@command("runner")
def runner(invocation: Invocation) -> None:
    """Run the daemon's programs. Only the units call this."""
    from tallynode.node.executors.runner import server
    from tallynode.node.support import logs

    logs.configure()
    with local_failures():
        server.run(invocation.directory)


runner.hidden = True

COMMANDS = [click.Group("service", [install, runner], help="Run the node under systemd.")]
