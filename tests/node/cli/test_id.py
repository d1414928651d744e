"""The `id` command, as a real process on real directories."""

import json
import subprocess
import sys
import tomllib

import pytest

from tallynode.config.load import load
from tallynode.wire.identity import Identity
from tests.support.external import ROOT

SEED = bytes(range(32))
IDENTITY = Identity.from_seed(SEED)


def cli(*args, stdin=""):
    command = [sys.executable, "-c", "from tallynode.node.cli.main import main; main()", *args]
    done = subprocess.run(command, cwd=ROOT, input=stdin, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def write_node(directory, seed, config):
    directory.mkdir()
    (directory / "identity.key").write_text(seed.hex())
    (directory / "mesh.psk").write_text("ab" * 32)
    (directory / "node.toml").write_text(config)
    return directory


def test_id_prints_a_block_that_a_peer_can_append(tmp_path):
    seller = write_node(
        tmp_path / "seller", SEED, '[node]\nlisten = "0.0.0.0:1"\nadvertise = "[::1]:7450"'
    )
    block = cli("--config", seller, "id").stdout
    buyer = write_node(tmp_path / "buyer", bytes(32), '[node]\nlisten = "127.0.0.1:1"' + block)
    [peer] = load(buyer / "node.toml").peers
    assert (peer.name, str(peer.address)) == ("seller", "[::1]:7450")
    assert (peer.node_id, peer.noise_public_key) == (IDENTITY.node_id, IDENTITY.noise_public)


@pytest.mark.parametrize(
    ("config", "address"), [("[broken", "HOST:PORT"), ('[node]\nlisten = "0.0.0.0:7"', "HOST:7")]
)
def test_id_leaves_an_unknown_address_to_fill_in(tmp_path, config, address):
    node = write_node(tmp_path / '7"', SEED, config)
    [peer] = tomllib.loads(cli("--config", node, "id").stdout)["peers"]
    assert (peer["address"], peer["name"]) == (address, f"node-{str(IDENTITY.node_id)[:6]}")


def test_id_without_a_key_is_bad_config(tmp_path):
    done = cli("--config", tmp_path, "id", "--json")
    assert (done.returncode, json.loads(done.stdout)["code"]) == (78, "bad_config")
    assert "identity.key" in done.stderr
