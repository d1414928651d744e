"""`buy --batch`. The seller's tasks count their own runs."""

import io
import json
import signal
from contextlib import closing

import pytest

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Failure
from tallynode.node.cli.commands.buy import batch_file, batch_plan
from tallynode.node.cli.commands.buy.batch_input import InputOptions
from tallynode.node.cli.commands.buy.batch_plan import derived_id
from tests.support.daemon import eventually, service

BATCH = ["buy", "seller", "echo", "--batch"]


def jsonl(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def test_derived_ids_never_change():
    # printf %s '["","summarize","caf\u00e9",0]' | sha256sum
    assert derived_id("", "summarize", "café", 0) == "batch-4dd6b5a0729d0680a2b9511ab65fb077"


def test_an_edited_file_buys_only_its_new_lines(nodes, tmp_path):
    file, before = tmp_path / "a.txt", nodes.seller.runs()
    file.write_text("one\ntwo cafés\none\n", encoding="utf-8")
    first = nodes.buyer.json(*BATCH, file)
    assert [(result["line"], result["result_ref"]) for result in first] == [
        (1, "one"),
        (2, "two cafés"),
        (3, "one"),
    ]
    assert (nodes.seller.runs() - before).total() == 3

    file = tmp_path / "B.TXT"
    file.write_bytes("\ufefftwo\u00a0cafe\u0301s \r\n\r\nthree\r\n\tone\r\none".encode())
    done = nodes.buyer.cli("buy", nodes.seller.node_id, "echo", "--batch", file)
    assert done.returncode == 0
    assert done.stdout.decode().splitlines()[:2] == [
        f"line 1, task {first[1]['task_id']}: completed",
        "  two cafés",
    ]
    before_paying, summary = done.stderr.decode().splitlines()
    assert before_paying.startswith(
        "1 task to buy, and 3 from an earlier run. The total is up to 25"
    )
    assert summary.startswith(
        "4 tasks: 4 completed. Paid 25 musd on mock:net. 3 came from an earlier"
    )
    assert (nodes.seller.runs() - before).total() == 4

    for _ in range(2):
        nodes.buyer.json(*BATCH, file, "--batch-id", "tuesday")
        assert (nodes.seller.runs() - before).total() == 8


def test_json_lines_name_their_own_work(nodes, tmp_path):
    file, node_id = tmp_path / "a.jsonl", str(nodes.seller.node_id)
    file.write_text(
        jsonl(
            {"peer": "seller", "service": "free", "prompt": " a\nb ", "task_id": "mine"},
            {"peer": "seller", "service": "echo", "prompt": "fail"},
            {"peer": node_id, "service": "echo", "prompt": "fail", "task_id": None},
        )
    )
    named, one, two = nodes.buyer.json("buy", "--batch", file, exits=1)
    assert (named["task_id"], named["result_ref"]) == ("mine", " a\nb ")
    assert (one["state"], two["state"]) == ("failed", "failed")
    assert one["task_id"] != two["task_id"]


def test_one_bad_line_buys_nothing(nodes, tmp_path):
    nodes.buyer.json("buy", "seller", "free", "hi", "--task-id", "taken")
    file = tmp_path / "a.jsonl"
    faults = [
        ({"peer": "bob"}, "'bob' is neither a node id"),
        ({"peer": "7"}, "node 7 is not in [[peers]]"),
        ({"service": "eco"}, "seller does not sell 'eco'"),
        ({"prompt": "x" * 5_000_000}, "the prompt has 5,000,000 bytes"),
        ({"task_id": "market:1"}, "task ids that begin with"),
        ({"task_id": "taken"}, "task id 'taken' already names other work"),
        ({"task_id": "good"}, "has the same task_id as line 1"),
    ]
    good = {"prompt": "fine", "task_id": "good"}
    file.write_text(jsonl(good, *({"prompt": "p"} | line for line, _ in faults)))
    problem = nodes.buyer.json(*BATCH, file, exits=1)
    assert problem["code"] == "bad_batch"
    for number, (_, words) in enumerate(faults, 2):
        assert f"line {number}: {words}" in problem["detail"]
    assert nodes.buyer.order("good") is None


def test_what_was_over_the_cap_is_tried_again(nodes):
    batch = [*BATCH, "-", "--format", "text", "--max-price"]
    [refused] = nodes.buyer.json(*batch, 24, stdin=b"dear", exits=1)
    assert refused["refusal"]["reason"] == "max_price"
    assert nodes.buyer.json(*batch, 25, stdin=b"dear")[0]["task_id"] == refused["task_id"]


@pytest.mark.parametrize(("name", "jobs", "at_once"), [("echo", "2", 2), ("narrow", "8", 1)])
def test_ctrl_c_begins_no_more(nodes, spawn, screen, tmp_path, name, jobs, at_once):
    file, before = tmp_path / "a.txt", nodes.seller.runs()
    file.write_text("sleep:600\n" * 3)
    batch = ["buy", "seller", name, "--batch", file, "--jobs", jobs, "--json"]
    process = spawn(nodes.buyer, *batch, stderr=screen.device)
    screen.wait_for("under way")
    assert f"0 of 3 done, {at_once} under way" in screen.text
    eventually(lambda: len(nodes.seller.runs() - before) == at_once)
    process.send_signal(signal.SIGINT)
    screen.wait_for("The same command resumes")
    assert [result["state"] for result in json.load(process.stdout)] == ["unknown"] * 3
    assert process.wait(60) == -signal.SIGINT
    assert len(nodes.seller.runs() - before) == at_once


def test_a_batch_outlives_crashes_and_its_seller(daemons, spawn, tmp_path):
    seller, buyer = daemons("seller", [service("echo", 25)]), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    file, prompts = tmp_path / "a.txt", [f"sleep:0.5{n % 10}" for n in range(40)]
    file.write_text("\n".join(prompts))
    seller.start()
    process = spawn(buyer.start(), *BATCH, file)
    eventually(lambda: len(seller.runs()) >= 5)
    process.kill()
    process, begun = spawn(buyer, *BATCH, file, "--json"), len(seller.runs())
    eventually(lambda: len(seller.runs()) >= begun + 5)
    buyer.kill()
    assert "unknown" in {result["state"] for result in json.load(process.stdout)}
    assert process.wait(60) == 69

    results = buyer.start().json(*BATCH, file, "--jobs", 32)
    assert [result["result_ref"] for result in results] == prompts
    assert seller.runs() == {result["task_id"]: 1 for result in results}
    assert seller.json("earnings")["totals"][0]["paid"] == str(40 * 25)
    seller.kill()
    assert buyer.json(*BATCH, file) == results


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b" \r\n\n", "holds no task"),
        ("a.txt", b"ok\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", "hi".encode("utf-16-le"), "--encoding utf-16"),
        ("a.txt", b"a\n" * 21, "more than 20 tasks"),
        ("a.txt", b"a" * 70_000, "line 1: is longer"),
        ("a.jsonl", b'{"prompt": "a"}\nplain', "line 2: is not JSON"),
        ("a.csv", b"prompt,n\na,1\nTotal:,1\n", "line 3: looks like a row of totals"),
        ("a.csv", b"prompt,n\na,1\n\nExported on Monday\n", "line 4: has no separator"),
        ("a.jsonl", b'{"prompt": "a", "n": Infinity}', "holds Infinity"),
        ("a.jsonl", b"[" * 60_000, "must be one object"),
        ("a.jsonl", b'{"text": "a"}', "has no key 'prompt' .its keys: 'text'.; name the one"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "same key twice"),
        ("a.jsonl", b'{"prompt": "a", "peer": 12}', "peer must be a string"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "surrogate"),
        ("a.jsonl", b"{}\n" * 12, "line 1 and 11 more: has no key 'prompt'"),
        ("a.jsonl", b"".join(b'{"k%d": 1}\n' % n for n in range(12)), "line 10: .*\nand 2 more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(nodes, tmp_path, monkeypatch, name, data, words):
    monkeypatch.setattr(batch_plan, "MAX_TASKS", 20)
    monkeypatch.setattr(batch_file, "MAX_LINE_CHARACTERS", 65_536)
    (file := tmp_path / name).write_bytes(data)
    source = batch_plan.BatchSource(
        file=str(file),
        file_format=batch_file.format_of(name),
        encoding=None,
        peer=str(nodes.seller.node_id),
        service="echo",
        inputs=InputOptions(),
        batch_id="bad files",
        retry_failed=False,
    )
    daemon = AdminClient(nodes.buyer.directory / "admin.sock")
    with closing(daemon), pytest.raises(Failure, match=words):
        batch_plan.make_plan(daemon, source, [], io.BytesIO())


def test_only_line_ends_end_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes('a\u2028b\r{"prompt": "c"}\r\n# d\n'.encode())
    rows = batch_file.text_rows(batch_file.Lines(str(tmp_path / "a.txt"), None))
    assert [row.cells["prompt"] for row in rows] == ["a\u2028b", '{"prompt": "c"}', "# d"]
