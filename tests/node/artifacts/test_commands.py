"""Attachments and results as a user meets them: real daemons, programs and a terminal."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support.artifacts import MIB, noise, ref_of
from tests.support.daemon import COMMAND, TALLYNODE, service
from tests.support.netnode import Rig

LIST = 'cat; echo "$TALLYNODE_ATTACHMENTS" | while read -r f; do cat "$f"; echo "${f##*/}"; done'
JOIN = """
import json, sys
for job in map(json.loads, sys.stdin):
    with open(job["result_file"], "wb") as result:
        for attachment in job["attachments"]:
            result.write(open(attachment["path"], "rb").read())
    print(json.dumps({"id": job["id"], "result_file": True}), flush=True)
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("artifacts")
    services = [
        service("list", 25, command=["/bin/sh", "-c", LIST]),
        service("join", worker=[sys.executable, "-ISc", JOIN], max_output_bytes=4 * MIB),
        service("echo", command=COMMAND, max_output_bytes=8 * MIB),
        service("short", command=COMMAND, max_prompt_bytes=100),
    ]
    with Rig(root) as rig:
        seller, buyer = rig.daemon(services, "seller"), rig.daemon(name="buyer")
        buyer.peers = [seller.as_peer()]
        yield seller.start(), buyer.start()


def test_a_command_reads_its_attachments_by_name(pair, tmp_path):
    _, buyer = pair
    files = [tmp_path / "Q3 résumé.txt", tmp_path / os.fsdecode(b"caf\xe9")]
    for file, text in zip(files, ("one ", "two "), strict=True):
        file.write_text(text)
    work = ["seller", "list", "hi ", "--task-id", "n", "--attach", files[0], "--attach", files[1]]
    assert buyer.json("order", "prepare", *work)["amount"] == "25"
    assert buyer.cli("buy", *work).stdout.decode() == "hi one Q3 résumé.txt\ntwo caf\ufffd"
    files[0].write_text("changed")
    assert buyer.json("buy", *work, exits=1)["code"] == "task_id_conflict"


def test_a_worker_hands_back_a_file_under_a_progress_bar(pair, tmp_path):
    seller, buyer = pair
    data = noise(MIB + 1)
    (file := tmp_path / "half").write_bytes(data)
    work = ["seller", "join", "", "--task-id", "w", "--attach", file, "--attach", file]
    screen, device = pty.openpty()
    command = [TALLYNODE, "--config", buyer.config, "buy", *work]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=device, timeout=120)
    os.close(device)
    with open(screen, "rb", buffering=0) as shown:
        assert b"#] 100% 1.0/1.0 MiB reading half" in shown.read(1 << 16)
    assert (done.returncode, done.stdout) == (0, data * 2)

    answer = buyer.json("order", "fetch", "seller", "w", "-o", tmp_path / "out")
    assert (answer["result_ref"], answer["result"]) == (ref_of(data * 2), None)
    assert (tmp_path / "out").read_bytes() == data * 2
    assert seller.cli("task", "output", buyer.node_id, "w").stdout == data * 2
    assert sorted(os.listdir(tmp_path)) == ["half", "out"]


def test_a_long_prompt_travels_and_its_result_is_fetched(pair):
    _, buyer = pair
    prompt = "naïve\r\n\0" * 150_000
    answer = buyer.json("buy", "seller", "echo", "-", stdin=prompt.encode())
    assert answer["result"] == f"{prompt}\n"
    assert answer["result_ref"] == ref_of(f"{prompt}\n".encode())
    refused = buyer.json("buy", "seller", "short", "x" * 2000, exits=1)
    assert "prompt_bytes: at most 100" in refused["error"]


def test_a_file_that_cannot_be_read_or_written_costs_nothing(pair, tmp_path):
    _, buyer = pair
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(2**30 + 1)
    for option, name, words in (
        ("--attach", "absent", "No such file"),
        ("--attach", "pipe", "not a regular file"),
        ("--attach", "huge", "the limit is 1073741824"),
        ("--output", "absent/out", "directory does not exist"),
    ):
        done = buyer.cli(
            "buy", "seller", "list", "", "--task-id", "x", option, tmp_path / name, "--json"
        )
        assert (done.returncode, json.loads(done.stdout)["state"]) == (1, "refused")
        assert words in done.stderr.decode()
    assert buyer.order("x") is None
