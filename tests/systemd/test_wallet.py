"""The wallet's key as a credential, under the shipped units."""

import pytest

from tests.support.chain import Wallet
from tests.support.manual import blocks
from tests.systemd.installation import lend_extras

HOME = "/var/lib/tallynode"
NODE, BUYER = f"tallynode --config {HOME}", f"tallynode --config {HOME}-buyer"
CONFIG = """
[payments]
settlement = "x402"
wallet_key_file = "wallet.key"
[[services]]
id = "read"
revision = "r1"
price = "free"
command = ["sh", "-c", "xargs cat 2>&1; env"]
reservation_retention_secs = 600
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_daemon_has_the_key_and_its_tasks_do_not(host, tmp_path):
    opt, wallet = tmp_path / "opt", Wallet.named("credential")
    lend_extras(opt, "wallycore")

    host.sh("tallynode service install")
    host.sh(f"cat > {HOME}/wallet.key", wallet.key.hex())
    host.sh(f"cat >> {HOME}/node.toml", CONFIG)
    (script,) = blocks("guide/real-money.md#keep-the-wallets-key-out-of-the-nodes-directory", "sh")
    host.sh(script.replace("sudo ", ""))
    assert host.json(f"{NODE} wallet")["address"] == wallet.address
    host.sh(f"{NODE} check; systemctl reload tallynode")

    host.sh(f"tallynode init {HOME}-buyer --listen 127.0.0.1:7451 --mesh-key {HOME}/mesh.psk")
    host.sh(f"tallynode service install --name buyer; {NODE} id >> {HOME}-buyer/node.toml")
    host.sh("systemctl start tallynode@buyer")
    places = "/run/credentials/tallynode.service/wallet.key /etc/tallynode/wallet.key"
    seen = host.sh(f"{BUYER} buy tallynode read '{places}'")
    assert seen.count("Permission denied") == 2 and wallet.key.hex() not in seen
    assert host.attempt(f"grep -rl {wallet.key.hex()} {HOME} /var/log/units").stdout == ""
