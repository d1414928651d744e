"""An installed tallynode needs nothing of the checkout."""

import zipfile

import pytest

from tests.support import daemon
from tests.support.external import ROOT, program
from tests.systemd.installation import build_wheel, call, copy_sources, install


def git_url(scratch):
    git = (program("git"), "-C", copy_sources(scratch), "-c", "user.name=t", "-c", "user.email=t@t")
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Test")):
        call(*git, *step)
    return f"git+{scratch.as_uri()}"


@pytest.mark.timeout(400)
def test_a_node_from_the_wheel_sells_to_a_node_from_a_git_url(tmp_path, daemons, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(tmp_path)
    url, wheel = git_url(tmp_path / "repository"), build_wheel(tmp_path)
    shipped = {
        f"tallynode/node/systemd/shipped/{unit.name}" for unit in (ROOT / "systemd").iterdir()
    }
    assert shipped < set(zipfile.ZipFile(wheel).namelist())

    seller = daemons("seller", [daemon.service("echo", 2500, command=daemon.COMMAND)])
    buyer = daemons("buyer")
    buyer.peers.append(seller.as_peer())
    for node, source in ((seller, wheel), (buyer, url)):
        installed = install(source, tmp_path / f"{node.name}-environment", "--no-compile")
        node.program = str(installed)
        node.start()
    bought = buyer.json("buy", "seller", "echo", "hello", "--task-id", "t")
    assert (bought["state"], bought["result_ref"]) == ("completed", "hello")
    assert (seller.task("t")["amount"], seller.runs()) == ("2500", {"t": 1})
