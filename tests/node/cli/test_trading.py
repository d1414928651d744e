"""The commands for buying and selling, against real daemons."""

import csv
import json
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.daemon import TALLYNODE, eventually, service

NASTY = "a\x1b[2Jb\u202ec"
SHOWN = r"a\x1b[2Jb\u202ec"


def output_of(node, *arguments, exits=0):
    done = node.cli(*arguments)
    assert done.returncode == exits, done.stderr
    return (done.stdout if exits == 0 else done.stderr).decode()


def follow(hint):
    """Runs the command that a message ends with, exactly as it is printed."""
    _, *arguments = shlex.split(hint[hint.rindex("tallynode --config") :])
    return subprocess.check_output([TALLYNODE, *arguments], text=True)


def test_buy_shows_its_progress_on_a_terminal_and_leaves_only_the_result(nodes, spawn, screen):
    buy = ["buy", "seller", "echo", "until:seen", "--task-id", "seen"]
    process = spawn(nodes.buyer, *buy, stdout=screen.device, stderr=screen.device)
    screen.wait_for("s] seller: running")
    (nodes.seller.marks / "seen").touch()
    screen.wait_for("until:seen\r\n")
    assert process.wait(60) == 0
    assert screen.lines() == ["until:seen", ""]
    again = nodes.buyer.cli(*buy)
    assert (again.stdout, again.stderr) == (b"until:seen", b"")


def test_ctrl_c_stops_the_watching_and_not_the_purchase(nodes, spawn):
    before = nodes.seller.runs()
    process = spawn(nodes.buyer, "buy", "seller", "echo", "until:interrupted", "--json")
    [task_id] = eventually(lambda: nodes.seller.runs() - before)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["state"]) == (-signal.SIGINT, "unknown")
    assert err.decode().rstrip().endswith(f"--task-id {task_id}")
    (nodes.seller.marks / "interrupted").touch()
    eventually(lambda: nodes.buyer.order(task_id)["state"] == "completed")


def test_max_price_is_kept_to_the_unit(nodes):
    buy = ["buy", "seller", "echo", "hi", "--task-id", "capped", "--max-price"]
    refused = nodes.buyer.json(*buy, 24, exits=1)
    assert (refused["state"], refused["refusal"]["reason"]) == ("refused", "max_price")
    assert "capped" not in nodes.seller.runs()
    assert nodes.buyer.json(*buy, 25)["amount"] == "25"


def test_hints_can_be_pasted(nodes):
    buyer = nodes.buyer
    accepted = output_of(buyer, "buy", "seller", "echo", "hi", "--no-wait", "--task-id=-it's")
    assert accepted.startswith("seller accepted task -it's.\n")
    assert "-it's" in follow(accepted)
    assert "paid 25 musd" in follow(output_of(buyer, "buy", "seller", "echo", "fail", exits=1))
    assert "25 musd on mock:net" in follow(output_of(buyer, "buy", "seller", "eco", "hi", exits=1))
    assert buyer.json("buy", "nobody", "echo", "hi", exits=1)["state"] == "refused"


def test_buy_any_names_the_provider_that_accepted(nodes):
    accepted = output_of(
        nodes.buyer, "buy", "any", "echo", "hi", "--no-wait", "--task-id", "whoever"
    )
    assert accepted.startswith("seller accepted task whoever.\n")
    assert "whoever" in follow(accepted)


def test_an_order_step_by_step_and_its_task(nodes):
    buyer, seller, task_id = nodes.buyer, nodes.seller, "t &1"
    order, task = ("seller", task_id), (buyer.node_id, task_id)
    assert "25 musd" in output_of(
        buyer, "order", "prepare", "seller", "echo", NASTY, "--task-id", task_id
    )
    assert buyer.json("order", "submit", *order, exits=1)["ok"] is False
    assert "transaction:" in output_of(buyer, "order", "purchase", *order)
    output_of(buyer, "order", "submit", *order)
    eventually(lambda: SHOWN in output_of(buyer, "order", "status", *order))
    assert "Z  paid 25 musd" in output_of(buyer, "order", "show", *order)
    assert task_id in output_of(buyer, "order", "list")

    assert task_id in output_of(seller, "task", "list")
    assert SHOWN in output_of(seller, "task", "show", *task)
    assert output_of(seller, "task", "output", *task) == NASTY
    assert "refund" in output_of(seller, "task", "refund", *task)
    assert "retired" in output_of(seller, "task", "forget", *task)

    buyer.json("order", "prepare", "seller", "echo", "hi", "--task-id", "unwanted")
    assert "cancelled" in output_of(buyer, "order", "cancel", "seller", "unwanted")


def test_backup_verify_and_reload_go_through_the_daemon(nodes, tmp_path):
    command = [TALLYNODE, "--config", nodes.seller.config, "backup", "copy.db"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "copy.db").read_bytes().startswith(b"SQLite")
    assert "all is well" in output_of(nodes.seller, "verify")
    assert output_of(nodes.buyer, "reload") == "Reloaded: 0 services, 1 peer.\n"


def test_a_backup_into_a_missing_directory_does_not_blame_the_journal(nodes, tmp_path):
    problem = nodes.seller.json("backup", tmp_path / "absent" / "copy.db", exits=1)
    assert problem["code"] == "no_such_directory"
    assert problem["detail"].startswith(f"{tmp_path / 'absent'} is not a directory")


@pytest.mark.parametrize("arguments", [["status"], ["buy", "seller", "echo", "hi"]], ids=" ".join)
def test_a_common_command_imports_nothing_slow(nodes, arguments):
    command = [sys.executable, "-X", "importtime", TALLYNODE, "--config", nodes.buyer.config]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "h2" in imported
    libraries = "anyio asyncio attrs blake3 cryptography h11 nacl sqlite3 ssl tomllib trio wcwidth"
    ours = "client.asynchronous client.transfers config.load journal wire.admin.tasks"
    assert not imported & {*libraries.split(), *(f"tallynode.{name}" for name in ours.split())}


def test_watch_follows_both_sides(nodes, spawn):
    lines = spawn(nodes.seller, "watch", "--json", "--task-id", "watched")
    words = spawn(nodes.buyer, "watch")
    assert json.loads(lines.stdout.readline()) == {"type": "hello"}
    assert words.stderr.readline().startswith(b"Watching")
    for task_id in ("other", "watched"):
        nodes.buyer.json("buy", "seller", "echo", "hi", "--task-id", task_id)
    for event in map(json.loads, lines.stdout):
        assert event["task"]["task_id"] == "watched"
        if event["task"]["state"] == "completed":
            break
    assert any(
        line.endswith(b"Z  order seller watched  echo  completed\n") for line in words.stdout
    )
    lines.send_signal(signal.SIGINT)
    assert lines.wait(60) == -signal.SIGINT
    assert b"interrupted" not in lines.stdout.read()


def test_a_crash_shows_in_status_and_is_resolved_with_the_commands_given(daemons, spawn):
    seller, buyer = daemons("seller", [service("echo", 25)]), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    seller.start()
    buyer.start().json("buy", "seller", "echo", "sleep:600", "--no-wait", "--task-id", "cut")
    watch = spawn(seller, "watch")
    assert watch.stderr.readline().startswith(b"Watching")
    eventually(seller.runs)
    seller.kill()
    assert watch.wait(60) == 69

    attention = output_of(seller.start(), "status").splitlines()
    assert attention[0].startswith("! Unresolved: 1 task, 0 orders")
    queue = follow(attention[1])
    output_of(seller, "unresolved", "--check", exits=1)
    assert "unresolved tasks and orders: 1" in output_of(seller, "doctor")
    assert "closed" in output_of(buyer, "order", "resolve", "seller", "cut", "--closed", "by mail")
    resolve = next(line for line in queue.splitlines() if "--failed" in line)
    assert "failed" in follow(resolve)
    assert output_of(seller, "unresolved", "--check") == "Nothing is unresolved.\n"


def test_status_fits_a_screen_and_earnings_add_up(daemons):
    big = 10**15 + 1
    names = ["echo", "=1+1", "007", "a;=2", *(f"idle{n}" for n in range(20))]
    seller = daemons("seller", [service(name, 25) for name in names] + [service("big", big)])
    buyer = daemons("buyer")
    buyer.peers = [seller.as_peer()]
    buyer.spend[0] |= {"max_per_task": str(big), "max_per_day": str(2 * big)}
    seller.peers = [{"name": f"p{n}", "node_id": str(n + 1)} for n in range(30)]
    for entry in seller.services:
        del entry["worker"]
        entry["command"] = ["cat"]
    assert output_of(seller.start(), "earnings") == "This node has earned nothing yet.\n"
    lines = "".join(json.dumps({"prompt": "hi", "service": name}) + "\n" for name in names[:4] * 2)
    batch = ["buy", "seller", "--batch", "-", "--format", "jsonl"]
    first, *_ = buyer.start().json(*batch, stdin=lines.encode())
    seller.json("task", "refund", buyer.node_id, first["task_id"])
    eventually(lambda: seller.json("earnings")["totals"][0]["refunds"])

    screen = output_of(seller, "status").splitlines()
    assert len(screen) <= 24
    assert max(map(len, screen)) <= 80
    assert "and 27 more (1 of 31 connected); --json lists all" in screen
    assert "and 21 more (25 in all); --json lists all" in screen
    assert any(line.startswith("earned:") and line.endswith("175 in all") for line in screen)
    assert f"today, of at most {2 * big}" in output_of(buyer, "status")

    total = output_of(seller, "earnings").splitlines()[-1]
    assert total.split() == ["total", "mock:net", "musd", "8", "200", "1", "25", "175"]
    assert seller.json("earnings", "--until", "2001-01-01") == {"items": [], "totals": []}
    assert seller.json("earnings", "--since", "2999-01-01")["items"] == []
    rows = list(csv.DictReader(output_of(seller, "earnings", "--csv").splitlines()))
    assert {row["service"] for row in rows} == {"echo", "'=1+1", "'007", "a;'=2"}
    assert sum(int(row["net"]) for row in rows) == 175

    buyer.json("buy", "seller", "big", "hi")
    done = seller.cli("earnings", "--csv")
    paid = [row["paid"] for row in csv.DictReader(done.stdout.decode().splitlines())]
    assert f"'{big}" in paid
    assert all(cell.startswith("'") for cell in paid)
    assert b"15 digits" in done.stderr
    assert seller.json("earnings")["totals"][0]["net"] == str(big + 175)
