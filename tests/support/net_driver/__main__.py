"""One real Net node, driven by JSON lines. Run it with a Python that has `net-mesh` installed:

    .venv/net-0.45.1/bin/python -m tests.support.net_driver --state DIRECTORY

The first line of output is a reply with the id 0, which holds the node's address and keys. After
that, each line of input is a request, and gets one reply:

    {"id": 1, "op": "status", "node": 42, "task_id": "t"}
    {"id": 1, "result": ...}   or   {"id": 1, "error": {"type", "message", "schematic"}}

The operations are the `op_*` methods in node.py. Each request runs in its own thread, so replies
may overtake each other. The process ends when its standard input is closed.

The node has Net's default settings unless a flag changes one. The exceptions are that it pays with
mock money, that it approves its own mock payments, and that it uses only the tests' addresses.

The seed fixes the node's id, but Net draws a new Noise key in each process. After a restart, let
the new process `accept` and the other node `connect`.
"""

import argparse
import hashlib
import json
import os
import re
import sys
import threading
from pathlib import Path

import net

from tests.support.net_driver.node import Node, require_test_address

DEFAULT_PSK = "5a" * 32

_stdout_lock = threading.Lock()


def seed_bytes(text):
    """Take 64 hex digits as the seed itself. Any other text stands for its SHA-256 hash."""
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    return hashlib.sha256(text.encode()).digest()


def emit(message):
    line = json.dumps(message)
    with _stdout_lock:
        print(line, flush=True)


def answer(node, line):
    request = json.loads(line)
    request_id = request.pop("id", None)
    try:
        operation = getattr(node, f"op_{request.pop('op')}")
        emit({"id": request_id, "result": operation(**request)})
    except Exception as error:  # noqa: BLE001 - the test decides what an error means.
        detail = {"type": type(error).__name__, "message": str(error), "schematic": None}
        if isinstance(error, net.PaymentRefused):
            message, schematic = error.args
            detail.update(message=message, schematic=schematic and json.loads(schematic))
        emit({"id": request_id, "error": detail})


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m tests.support.net_driver",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--state", type=Path, required=True, help="the directory of the stores and the run log")
    add("--seed", type=seed_bytes, help="the identity, as 64 hex digits or a name (random)")
    add("--bind", type=require_test_address, default="127.0.0.1:0", help="the UDP address")
    add("--psk", default=DEFAULT_PSK, help="the mesh key, as 64 hex digits (5a, 32 times)")
    add("--profile", choices=("dev_test", "production"), default="dev_test", help="spend profile")
    add("--preflight", action="store_true", help="install the check that `op_preflight` controls")
    add("--reflex", type=require_test_address, help="the address to announce")
    return parser.parse_args()


def main():
    node = Node(parse_options())
    emit({"id": 0, "result": node.identity()})
    for line in sys.stdin:
        if line.strip():
            threading.Thread(target=answer, args=(node, line), daemon=True).start()
    # Threads may be blocked inside Net's native code, where an orderly exit would hang.
    os._exit(0)


if __name__ == "__main__":
    main()
