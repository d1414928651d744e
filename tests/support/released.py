"""The last release of tallynode, taken from this repository's git history.

Tests use the release through the `released_daemons` fixture, to check that a node of this checkout
trades with a node that has not been upgraded, and opens a directory that the release wrote.
"""

import compileall
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.external import ROOT, program

RELEASED_COMMIT = "5e60d03e35180547f7a9acb0bad261049f13ea43"
_PACKAGES = ("config", "journal", "node", "systemd", "tallynode", "wire")


def install_release(directory):
    """Install the release into a new environment, and return the path of its `tallynode`.

    The environment borrows its libraries from the one that runs the tests, so nothing is
    downloaded. Python reads no `.pth` file in a borrowed directory, so the editable installation of
    this checkout stays invisible to the release.
    """
    git = [program("git"), "-C", ROOT]
    archive = subprocess.run([*git, "archive", RELEASED_COMMIT, *_PACKAGES], capture_output=True)
    if archive.returncode != 0:
        pytest.skip(
            f"needs the released commit {RELEASED_COMMIT[:7]}, which a shallow clone lacks; "
            "run `git fetch --unshallow`"
        )
    directory = Path(directory)
    venv.create(directory, symlinks=True)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    subprocess.run(["tar", "-x", "-C", site_packages], input=archive.stdout, check=True)
    # Where PYTHONDONTWRITEBYTECODE is set, each command would otherwise compile the source again.
    compileall.compile_dir(site_packages, quiet=1)
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    command = directory / "bin" / "tallynode"
    command.write_text(f"#!{directory}/bin/python\nfrom node.cli.main import main\nmain()\n")
    command.chmod(0o755)
    return str(command)
