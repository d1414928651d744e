"""Installing this tree as a user would."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.external import ROOT

SOURCES = (".editable", "config", "journal", "node", "systemd", "tallynode", "wire")


def call(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, (argv, done.stdout, done.stderr)
    return done.stdout


def copy_sources(target):
    for name in SOURCES:
        shutil.copytree(
            ROOT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, target)
    return target


def build_wheel(scratch):
    source = copy_sources(scratch / "source")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, source)
    (wheel,) = scratch.glob("tallynode-*.whl")
    return wheel


def install(what, environment, *options, python=sys.executable):
    """Install into a new environment that has not even pip, and return its `tallynode`."""
    call(python, "-m", "venv", "--without-pip", environment, umask=0o022)
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin/python")
    call(*pip, "install", *options, what, cwd=environment, umask=0o022)
    return environment / "bin/tallynode"


def lend_extras(opt, module):
    """Give an installation this environment's libraries, among which is `module`."""
    extras = Path(importlib.util.find_spec(module).origin).parents[1]
    call("sh", "-c", 'cp -alT "$0" "$1" || cp -aT "$0" "$1"', extras, opt / "extras")
    (packages,) = opt.glob("tallynode/lib/*/site-packages")
    (packages / "extras.pth").write_text("/opt/extras")
