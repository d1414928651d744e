"""A function, an A2A agent and a Temporal workflow under the shipped units."""

import shutil

import pytest

from tests.support.daemon import eventually
from tests.support.external import ROOT, program
from tests.support.manual import blocks
from tests.systemd.installation import lend_extras

HOME = "/var/lib/tallynode"
SELLER, BUYER = f"tallynode --config {HOME}", f"tallynode --config {HOME}-buyer"
SERVERS = """
cd /root
echo sesame > /etc/agent.key; chmod 600 /etc/agent.key
start() { systemd-run --working-directory=/root --setenv=HOME=/root --setenv=AWAY_PORT=9999 \
    --setenv=TEMPORAL_VERSION_CHECK_DISABLED=1 --property=Restart=always \
    --property=RestartSec=1 --property=StartLimitIntervalSec=0 "$@"; }
start /opt/temporal server start-dev --headless --ip 127.0.0.1 --port 7233 \
    --dynamic-config-value frontend.enableServerVersionCheck=false
start /opt/tallynode/bin/python /opt/flows.py
start /opt/tallynode/bin/python /opt/sample_agent.py 9999 sesame
mkdir /etc/systemd/system/tallynode.service.d
printf '[Service]\\nLoadCredential=agent.key:/etc/agent.key\\n' \
    > /etc/systemd/system/tallynode.service.d/agent.conf
systemctl daemon-reload
"""
MONEY = """
[payments]
settlement = "mock"
[[spend]]
network = "mock:net"
asset = "musd"
max_per_task = "5000"
max_per_day = "1000000"
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_kind_sells_and_an_agents_task_outlives_the_units(host, tmp_path):
    opt = tmp_path / "opt"
    lend_extras(opt, "temporalio")
    shutil.copy(program("temporal"), opt)
    shutil.copy(ROOT / "tests/node/executors/adapters/sample_agent.py", opt)
    (opt / "flows.py").write_text(blocks("guide/selling.md#sell-a-temporal-workflow", "python")[0])

    host.sh("tallynode service install")
    host.sh(SERVERS)
    host.sh(
        f"cat > {HOME}/agent.py", blocks("guide/selling.md#sell-a-python-function", "python")[0]
    )
    function, agent, flow = (
        blocks(f"guide/selling.md#sell-{kind}", "toml")[0]
        for kind in ("a-python-function", "an-a2a-agent", "a-temporal-workflow")
    )
    host.sh(f"cat >> {HOME}/node.toml", MONEY + function.replace('"shout"', '"own"') + agent + flow)
    host.sh("systemctl start tallynode")
    host.sh(f"tallynode init {HOME}-buyer --listen 127.0.0.1:7451 --mesh-key {HOME}/mesh.psk")
    host.sh("tallynode service install --name buyer")
    host.sh(f"{{ cat; {SELLER} id; }} >> {HOME}-buyer/node.toml", MONEY)
    host.sh("systemctl start tallynode@buyer")
    for name in ("own", "research", "shout"):
        buy = f"{BUYER} buy tallynode {name} hi"
        assert eventually(lambda buy=buy: host.attempt(buy).stdout.strip(), 60) == "HI"
    assert host.sh("for p in $(pgrep -f 'adapters[.]'); do ps -o user:20= $p; done").split() == [
        "tallytask",
        "tallytask",
    ]

    buy = f"{BUYER} buy tallynode research 'wait gate' --task-id kept"
    host.sh(f"{buy} --no-wait")
    eventually(lambda: "start kept" in host.sh("cat /root/agent.log"))
    host.sh("systemctl restart tallynode")
    host.sh("systemctl kill --signal=KILL tallynode-runner || true")
    host.sh("touch /root/gate")
    assert host.sh(buy) == "WAIT GATE"
    assert host.sh("grep kept /root/agent.log") == "start kept"
    assert host.attempt(f"grep -rl sesame {HOME} /var/log/units").stdout == ""
