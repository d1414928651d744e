"""What tests need from outside the repository.

A test that lacks one of these things is skipped, with a reason that says how to get the thing.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from tallynode.node.executors.sandbox import landlock
from tallynode.node.executors.sandbox.support import why_unsupported

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
INSTALLED = ROOT / ".venv" / "programs"  # The Makefile and .ci/run install programs here.
NET_VERSIONS = ("0.37.0", "0.45.1")

_INSTALLED_BINS = ("npm/node_modules/@foundry-rs/*/bin", "temporal/bin", "net-mesh-cli/bin")
_FROM_NPM = "install npm, and `make test` then gets it"
_HOW_TO_GET = {
    "anvil": _FROM_NPM,
    "ip": "install the Debian package iproute2",
    "net-mesh": "`make test` installs it from the Python package net-mesh-cli",
    "nft": "install the Debian package nftables",
    "temporal": "install Temporal's command line, which is temporalio-cli on conda-forge",
    **dict.fromkeys(("nsenter", "setpriv", "unshare"), "install the Debian package util-linux"),
}


def shared(name):
    """Return the path of one of Net's test vectors, which are not part of this repository."""
    path = SHARED / name
    if not path.exists():
        pytest.skip("needs Net's test vectors; put them in ../shared/vectors")
    return path


def vector(name):
    return json.loads(shared(f"vectors/{name}").read_bytes())


def program(name):
    """Return the path of a program that is on PATH, or that the Makefile or .ci/run installed."""
    installed = (str(folder) for pattern in _INSTALLED_BINS for folder in INSTALLED.glob(pattern))
    if found := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *installed])):
        return found
    package = name.partition("-")[0]  # For example, systemd-analyze comes with systemd.
    how = _HOW_TO_GET.get(name, f"install the Debian package {package}")
    pytest.skip(f"needs the program {name}; {how}")


def net_python(version):
    """Return a Python that has this version of net-mesh. NET45_PYTHON and the like override it."""
    default = ROOT / ".venv" / f"net-{version}" / "bin" / "python"
    python = Path(os.environ.get(f"NET{version.split('.')[1]}_PYTHON", default))
    if not python.exists():
        pytest.skip(f"needs net-mesh {version}; `make test` installs it")
    return str(python)


def old_a2a_python():
    """Return a Python that has version 0.3 of the official A2A SDK."""
    python = ROOT / ".venv" / "a2a-0.3" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs a2a-sdk 0.3; `make test` installs it")
    return str(python)


def model_environment():
    """Return the environment of the guide's real model, which has the model in `minilm`."""
    environment = ROOT / ".venv" / "model"
    if not (environment / "minilm" / "onnx" / "model_quantized.onnx").exists():
        pytest.skip("needs a small model from Hugging Face; `make test` downloads it")
    return environment


def token_bytecode():
    """Return tests/support/TestUSD.sol as the Makefile has compiled it, in hex."""
    path = INSTALLED / "token" / "TestUSD_sol_TestUSD.bin"
    if not path.exists():
        pytest.skip(f"needs the Solidity compiler for the test token; {_FROM_NPM}")
    return "0x" + path.read_text()


def require_sandbox(abi=None):
    """Skip the test unless this host has the sandbox, with at least this Landlock ABI."""
    if cause := why_unsupported():
        pytest.skip(cause)
    if landlock.abi() < (abi or 0):
        pytest.skip(f"needs a kernel with version {abi} of Landlock")
