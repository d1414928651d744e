"""An installed tallynode needs nothing of the checkout, and shadows none of a user's modules."""

import os
import sys
import zipfile

import pytest

from tests.support.daemon import COMMAND, service
from tests.support.external import ROOT, program
from tests.systemd.installation import build_wheel, call, copy_sources, install

pytestmark = pytest.mark.timeout(400)

AGENT = """
from config.settings import GREETING
from node import NAME

def greet(prompt):
    return f"{GREETING} {prompt}, from {NAME}"
"""


@pytest.fixture(autouse=True)
def _away_from_the_checkout(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return str(install(wheel, tmp_path_factory.mktemp("environment"), "--no-compile"))


@pytest.fixture(scope="module")
def editable(tmp_path_factory):
    source = copy_sources(tmp_path_factory.mktemp("source"))
    environment = tmp_path_factory.mktemp("environment")
    return str(install(source, environment, "--no-compile", "--editable"))


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def git_url(scratch):
    git = (program("git"), "-C", copy_sources(scratch), "-c", "user.name=t", "-c", "user.email=t@t")
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Test")):
        call(*git, *step)
    return f"git+{scratch.as_uri()}"


def test_the_wheel_has_one_top_level_package_with_all_of_the_source(wheel):
    files = files_in(wheel)
    assert {name.partition("/")[0] for name in files} == {"tallynode"}
    folders = ("config", "journal", "node", "wire")
    modules = {path for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert {f"tallynode/{path.relative_to(ROOT)}" for path in modules} < files
    units = (ROOT / "systemd").iterdir()
    assert {f"tallynode/node/systemd/shipped/{unit.name}" for unit in units} < files


def test_the_sdist_installs_the_same_files_as_the_wheel(wheel, tmp_path):
    source = copy_sources(tmp_path / "source")
    call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=source)
    (sdist,) = tmp_path.glob("tallynode-*.tar.gz")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", sdist)
    (rebuilt,) = tmp_path.glob("tallynode-*.whl")
    assert files_in(rebuilt) == files_in(wheel)


def test_a_node_from_the_wheel_sells_to_a_node_from_a_git_url(tmp_path, daemons, from_wheel):
    from_git = install(git_url(tmp_path / "repository"), tmp_path / "environment", "--no-compile")
    seller = daemons("seller", [service("echo", 2500, command=COMMAND)], program=from_wheel)
    buyer = daemons("buyer", program=str(from_git))
    buyer.peers.append(seller.as_peer())
    seller.start()
    bought = buyer.start().json("buy", "seller", "echo", "hello", "--task-id", "t")
    assert (bought["state"], bought["result_ref"]) == ("completed", "hello")
    assert (seller.task("t")["amount"], seller.runs()) == ("2500", {"t": 1})


@pytest.mark.parametrize("installation", ["from_wheel", "editable"])
def test_a_sold_function_imports_its_own_config_and_node(daemons, request, installation):
    greet = service("greet", 25, function="agent.py:greet")
    del greet["worker"]
    seller = daemons("seller", [greet], program=request.getfixturevalue(installation))
    # With no __init__.py, this folder would lose to any installed package that is named `config`.
    (seller.directory / "config").mkdir()
    (seller.directory / "config/settings.py").write_text("GREETING = 'Hello'")
    (seller.directory / "node.py").write_text("NAME = 'my node'")
    (seller.directory / "agent.py").write_text(AGENT)
    buyer = daemons("buyer")
    buyer.peers.append(seller.as_peer())
    seller.start()
    bought = buyer.start().json("buy", "seller", "greet", "Ann")
    assert bought["result_ref"] == "Hello Ann, from my node"


def test_commands_work_with_a_users_own_modules_on_pythonpath(tmp_path, from_wheel):
    for name in ("config", "journal", "node", "wire"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported the wrong {name}')")
    environment = os.environ | {"PYTHONPATH": "."}
    assert "Usage:" in call(from_wheel, "--help", env=environment)
    call(from_wheel, "init", "seller", env=environment)
    call(from_wheel, "--config", "seller", "verify", env=environment)
