"""What `service install` writes, as systemd's own tools judge it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tallynode.config.hosting import Hosting
from tallynode.node.support.errors import Refused
from tallynode.node.systemd import units
from tests.support.daemon import TALLYNODE
from tests.support.external import ROOT, program
from tests.systemd.installation import call


@pytest.fixture
def install(root, tmp_path):
    program("systemd-sysusers")

    def install(*options):
        argv = (TALLYNODE, "service", "install", "--root", tmp_path, *options, "--json")
        return json.loads(call(*argv, umask=0o077))

    return install


def analyze(*arguments):
    argv = [program("systemd-analyze"), *arguments]
    return subprocess.run(argv, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("name", [None, "eu-1"])
def test_units_verify_without_a_word_and_score_2_or_less(tmp_path, name):
    executable = tmp_path / "100% mine/tallynode"
    executable.parent.mkdir()
    executable.touch(0o755)
    files = units.unit_files(Hosting(name), executable)
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    instances = [tmp_path / file.replace("@", f"@{name}") for file in files]
    done = analyze("verify", "--recursive-errors=no", *instances)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    services = [tmp_path / file for file in files if file.endswith(".service")]
    assert len(services) == 2
    for service in services:
        done = analyze("security", "--offline=true", "--threshold=20", service)
        assert done.returncode == 0, done.stdout + done.stderr


def test_no_unit_forbids_the_jit_compiler_of_a_signer_or_a_task():
    files = units.unit_files(Hosting(None), ROOT / "tallynode")
    assert files and not [text for text in files.values() if "\nMemoryDenyWriteExecute" in text]


def test_templates_differ_from_the_plain_units_only_in_names():
    templates = list((ROOT / "systemd").glob("*@.*"))
    assert len(templates) == 3
    for template in templates:
        text = template.read_text().replace("@%i", "").replace("-%i", "").replace(" %i", "")
        assert text == template.with_name(template.name.replace("@", "")).read_text()


def test_a_second_install_keeps_the_node_and_mends_its_files(install, tmp_path):
    directory = tmp_path / "var/lib/tallynode-b"
    made = {"unit": "tallynode@b.service", "directory": str(directory), "new": True}
    assert install("--name", "b") == made
    unit = tmp_path / "etc/systemd/system/tallynode@.service"
    assert f"ExecStart={Path(TALLYNODE).resolve()} " in unit.read_text()
    (directory / "node.toml").write_text("# mine")
    os.chown(directory / "mesh.psk", 0, 0)
    (directory / "mesh.psk").chmod(0o644)
    (tmp_path / "elsewhere").touch()
    (directory / "linked.key").symlink_to(tmp_path / "elsewhere")
    before = {path: path.is_dir() or path.read_bytes() for path in directory.iterdir()}

    assert install("--name", "b") == made | {"new": False}
    assert {path: path.is_dir() or path.read_bytes() for path in directory.iterdir()} == before
    key = (directory / "mesh.psk").stat()
    assert (key.st_uid, key.st_mode & 0o777) == (directory.stat().st_uid, 0o600)
    assert key.st_uid not in (0, (tmp_path / "var/lib/tallytask-b").stat().st_uid)
    assert (tmp_path / "elsewhere").stat().st_uid == 0
    assert (tmp_path / "var/lib").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("name", ["", "../x", "Big", "a b", "x" * 22])
def test_a_name_that_no_user_could_have_is_refused(tmp_path, name):
    argv = [TALLYNODE, "service", "install", "--root", tmp_path, "--name", name]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "lower-case letters" in done.stderr


def test_an_installation_that_the_service_could_not_run_is_explained(tmp_path, monkeypatch):
    assert "is under /home" in units.why_unreachable(Path("/home/a/.local/bin/tallynode"))
    monkeypatch.setattr(sys, "executable", "/root/.pyenv/bin/python")
    assert "is under /root" in units.why_unreachable(Path("/bin/sh"))
    monkeypatch.setattr(units, "HIDDEN", ())
    tmp_path.chmod(0o700)
    assert "is closed to other users" in units.why_unreachable(tmp_path / "tallynode")
    with pytest.raises(Refused, match="a dollar sign"):
        units.unit_files(Hosting(), Path("/opt/$x/tallynode"))
