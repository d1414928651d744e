"""What tests take from outside the project. Without it they skip, and say what is missing."""

import importlib.util
import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
NET_VERSIONS = ("0.37.0", "0.45.1")


def shared(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def vector(name):
    return json.loads(shared(f"vectors/{name}").read_bytes())


def program(name):
    return shutil.which(name) or pytest.skip(f"needs the program {name}")


def net_python(version):
    """An interpreter that has this release of net-mesh: NET45_PYTHON, or that of `make test`."""
    default = ROOT / ".venv" / f"net-{version}" / "bin" / "python"
    python = Path(os.environ.get(f"NET{version.split('.')[1]}_PYTHON", default))
    if not python.exists():
        pytest.skip(f"needs net-mesh {version}, which `make test` installs")
    return str(python)


@cache
def netpeer_client():
    """The module that drives a real Net node."""
    path = shared("tools/netpeer_client.py")
    spec = importlib.util.spec_from_file_location("netpeer_client", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
