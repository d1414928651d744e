"""The `service` commands: `install`, and the hidden `runner` that the systemd units start."""

import sys
from pathlib import Path

import click

from tallynode.config.template import DEFAULT_LISTEN
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.invocation import Invocation, command, local_failures


def _next_steps(unit: str, directory: str, is_new: bool) -> list[str]:
    node = "Made a new node in" if is_new else "Kept the node in"
    return [
        f"Installed {unit}. {node} {directory}.",
        "",
        *terminal.fields(
            ("Add services and peers to", f"{directory}/node.toml"),
            ("Check the config", f"sudo tallynode --config {directory} check"),
            ("Start it, now and at boot", f"sudo systemctl enable --now {unit}"),
            ("After an upgrade", f"sudo systemctl restart {unit}"),
        ),
    ]


@command("install")
@click.option("--name", metavar="NAME", help="Install an additional node, as tallynode@NAME.")
@click.option(
    "--root",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Install into this directory tree, such as an image, and not into this host.",
)
def install(invocation: Invocation, name: str | None, root: Path | None) -> None:
    """Write the systemd units, and make the users and the node if they are missing.

    No key, journal or config is overwritten, and nothing is started.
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
        installed = installer.install(hosting, Path(sys.argv[0]).resolve(), root, DEFAULT_LISTEN)
    if installed.warning:
        terminal.print_note(f"warning: {installed.warning}")
    directory = str(installed.directory)
    invocation.answer(
        {"unit": hosting.unit, "directory": directory, "new": installed.is_new},
        lambda _: _next_steps(hosting.unit, directory, installed.is_new),
    )


@command("runner")
def runner(invocation: Invocation) -> None:
    """Run the daemon's tasks as another user. Only the systemd units call this."""
    from tallynode.node.executors.runner import server
    from tallynode.node.support import logs

    logs.configure()
    with local_failures():
        server.run(invocation.directory)


runner.hidden = True

service_group = click.Group("service", [install, runner], help="Run the node under systemd.")
