"""The metrics and the log of real daemons that have traded."""

import base64
import re
import socket
from pathlib import Path

import pytest

from tallynode.journal import orders
from tallynode.journal.writer import offline_snapshot
from tests.node.admin import curl
from tests.support.daemon import PSK, Daemon, eventually, service

DOCS = Path(__file__).parents[3] / "docs"
SECRET = "a-private-text"
ODD = 'o"d\\d{é}'
MUSD = '{network="mock:net",asset="musd"}'
PORT = '[metrics]\nlisten = "127.0.0.1:0"'
QUOTING = ["/bin/sh", "-c", "head -n 1 >&2; exit 1"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("observe")
    services = [
        service("paid", 25),
        service(ODD),
        service("fails", 7, command=QUOTING, refund_on_failure=True),
        service(
            "picky", 3, preflight=["/bin/sh", "-c", f"echo {SECRET}; echo {SECRET} >&2; exit 1"]
        ),
        service("dies", 100, worker=QUOTING),
    ]
    seller, buyer = Daemon(root / "seller", services), Daemon(root / "buyer")
    try:
        seller.api, buyer.api = curl.linked(curl.with_tables(seller, PORT), buyer)
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.sendto(b"EN" + bytes(98), ("127.0.0.1", int(seller.address.partition(":")[2])))
        for number, offered in enumerate(services):
            buyer.api.buy(offered["id"], SECRET, f"t{number}\n")
        eventually(lambda: buyer.api.metrics()[f"returned_total{MUSD}"])
        eventually(lambda: all("is unresolved" in daemon.log() for daemon in (seller, buyer)))
        seller.url = re.search(r'metrics are at (http://[^"]+)', seller.log())[1]
        seller.metrics, buyer.metrics = seller.api.metrics(), buyer.api.metrics()
        buyer.stop()
        yield seller, buyer
    finally:
        seller.close()
        buyer.close()
    assert "Traceback" not in seller.log() + buyer.log()


def nonzero(metrics, *prefixes):
    return {name: value for name, value in metrics.items() if value and name.startswith(prefixes)}


def test_the_seller_counts_tasks_and_money(pair):
    metrics = pair[0].metrics
    assert nonzero(metrics, "tasks", "earned", "refu", "unresolved{", "journal_up", "peers") == {
        'tasks_total{service="paid",outcome="completed"}': 1,
        'tasks_total{service="o\\"d\\\\d{é}",outcome="completed"}': 1,
        'tasks_total{service="fails",outcome="failed"}': 1,
        'tasks_total{service="dies",outcome="interrupted"}': 1,
        'refusals_total{reason="prepare"}': 1,
        f"earned_total{MUSD}": 132,
        f"refunded_total{MUSD}": 7,
        'unresolved{queue="tasks"}': 1,
        "journal_up": 1,
        "peers_connected": 1,
    }
    assert metrics['unresolved_oldest_seconds{queue="tasks"}'] >= 1
    assert metrics['tasks_total{service="paid",outcome="failed"}'] == 0
    assert nonzero(metrics, "dropped_total{cause=")
    buckets = [n for name, n in metrics.items() if name.startswith("journal_commit_seconds_bucket")]
    assert buckets == sorted(buckets)
    assert buckets[-1] == metrics["journal_commit_seconds_count"] >= 10
    assert metrics["journal_commit_seconds_sum"] > 0


def test_the_buyer_counts_orders_and_money(pair):
    assert nonzero(pair[1].metrics, "orders", "spent", "returned", "unresolved{", "peer_up") == {
        'orders_total{outcome="completed"}': 2,
        'orders_total{outcome="failed"}': 1,
        'orders_total{outcome="interrupted"}': 1,
        'orders_total{outcome="refused"}': 1,
        f"spent_total{MUSD}": 132,
        f"returned_total{MUSD}": 7,
        f"spent_today{MUSD}": 125,
        'unresolved{queue="orders"}': 1,
        'peer_up{peer="seller"}': 1,
    }


def test_the_rules_and_the_manual_name_metrics_that_exist(pair):
    page = pair[0].api.get("/metrics")
    families = set(re.findall(r"(?m)^# TYPE tallynode_(\w+)", page))
    ruled = set(re.findall(r"tallynode_(\w+)", (DOCS / "guide/alerts.yml").read_text()))
    assert ruled and ruled <= {name.partition("{")[0] for daemon in pair for name in daemon.metrics}
    table = (DOCS / "reference/monitoring.md").read_text().partition("## The log")[0]
    cells = re.findall(r"(?m)^\| (`[^|]+)", table)
    assert set(re.findall(r"\w+", " ".join(cells))) == families


def test_the_log_tells_each_end_and_no_secret(pair):
    seller, buyer = pair
    about = f'task_id="t0\\n" owner={buyer.node_id} service=paid price="25 musd"'
    assert f'level=info msg="a task ended" {about} outcome=completed\n' in seller.log()
    assert seller.log().count('msg="a task ended"') == 4
    assert buyer.log().count('msg="an order ended"') == 5
    for daemon, reason in ((seller, "outcome_unknown"), (buyer, "interrupted")):
        [line] = re.findall('level=warning msg="an? \\w+ is unresolved".*', daemon.log())
        assert '"t4\\n"' in line and line.endswith(f"reason={reason}")

    with offline_snapshot(buyer.directory / "journal.db") as db:
        payloads = [order.quoted.payload for order in orders.everything(db) if order.quoted]
    assert len(payloads) == 3
    keys = [bytes.fromhex((daemon.directory / "identity.key").read_text()) for daemon in pair]
    log = (seller.log() + buyer.log()).replace("\\", "")
    for secret in (SECRET.encode(), PSK, *keys, *payloads):
        for form in (secret.hex(), base64.b64encode(secret).decode(), repr(secret)[2:-1]):
            assert form.replace("\\", "") not in log


def test_the_port_serves_the_metrics_and_nothing_else(pair):
    url = pair[0].url
    reply = curl.run(curl.command(url))
    assert (reply.status, reply.kind) == (200, "text/plain; version=0.0.4; charset=utf-8")
    assert f"tallynode_earned_total{MUSD} 132\n".encode() in reply.body
    for status, arguments in (
        (200, ["--head", url]),
        (200, ["--http1.0", f"{url}?a=b"]),
        (404, [url.replace("metrics", "v1/status")]),
        (405, ["-d", "{}", url]),
        (431, ["-H", f"a: {'a' * 9000}", url]),
        (400, ["-X", "G T", url]),
    ):
        assert curl.run(curl.command(*arguments)).status == status


def test_reload_changes_the_level_and_refuses_what_takes_a_restart(daemons):
    daemon = daemons("node")
    api = curl.Api(daemon.start())
    for key, table in (("metrics.listen", PORT), ("admin.read_group", "[admin]\nread_group = 0")):
        curl.with_tables(daemon, table).write_config()
        reply = api.call("POST", "/v1/reload")
        assert reply.status == 422
        assert f"{key}: has changed, which takes a restart" in reply.json["detail"]
    for level, lines in (("warning", 0), ("INFO", 1)):
        daemon.node["log_level"] = level
        curl.with_tables(daemon, "").write_config()
        api.post("/v1/reload")
        assert daemon.log().count('msg="reloaded') == lines


def test_a_port_that_is_taken_is_explained(daemons):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        daemon = curl.with_tables(daemons("node"), f'[metrics]\nlisten = "{address}"')
        daemon.write_config()
        done = daemon.cli("run")
    assert done.returncode == 1
    assert f"cannot listen on {address} (metrics.listen): Address already".encode() in done.stderr
