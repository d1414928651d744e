"""`make demo`: two daemons on loopback trade, and one of them is killed in the middle of a task."""

import json
import shlex
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, STDOUT

from tallynode.node.executors.sandbox.support import why_unsupported

TALLYNODE = str(Path(sys.executable).with_name("tallynode"))

SHOUT = """\
#!/bin/sh
echo "$TALLYNODE_TASK_ID" >> runs.log
prompt=$(cat)
[ "$prompt" = "take your time" ] && sleep 60
echo "$prompt" | tr a-z A-Z
"""
SPELL = """\
import time

def spell(word: str, pause: float = 0.3, *, task):
    for letter in word:
        time.sleep(pause)
        task.charge(10)
        yield letter.upper() + "\\n"
"""
SELLER = """
[market]

[payments]
settlement = "mock"

[[services]]
id = "echo"
revision = "r1"
price = "free"
command = ["cat"]
reservation_retention_secs = 604800

[[services]]
id = "shout"
revision = "r1"
price = { network = "mock:net", asset = "musd", amount = "2500" }
command = ["./shout.sh"]
writable = ["runs.log"]
reservation_retention_secs = 604800

[[services]]
id = "spell"
revision = "r1"
price = { network = "mock:net", asset = "musd", amount = "5000", metered = true }
function = "spell.py:spell"
typed = true
reservation_retention_secs = 604800
"""
BUYER = """
[payments]
settlement = "mock"

[[spend]]
network = "mock:net"
asset = "musd"
max_per_task = "5000"
max_per_day = "1000000"
"""


def explain(line: str) -> None:
    print(f"\n# {line}", flush=True)


def wait_for(what: str, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"demo: gave up waiting for {what}")
        time.sleep(0.1)


class Node:
    """A node in a temporary directory, driven through the `tallynode` command."""

    def __init__(self, directory: Path, cleanup: ExitStack, *options: str) -> None:
        self.directory, self._cleanup = directory, cleanup
        with socket.socket(type=socket.SOCK_DGRAM) as spare:
            spare.bind(("127.0.0.1", 0))
            listen = f"127.0.0.1:{spare.getsockname()[1]}"
        self.run("init", str(directory), "--listen", listen, *options).check_returncode()

    def configure(self, text: str) -> None:
        with open(self.directory / "node.toml", "a") as config:
            config.write(text)

    def start(self) -> None:
        with open(self.directory / "daemon.log", "a") as log:
            self.process = subprocess.Popen(self._command("run"), stderr=log)
        self._cleanup.callback(self.process.wait, 60)
        self._cleanup.callback(self.process.terminate)
        wait_for(f"the {self.directory.name}", lambda: self.run("status").returncode == 0)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self._command(*arguments), capture_output=True, text=True, timeout=120
        )

    def show(self, *arguments: str, exits: int = 0, expect: str = "") -> str:
        """Run a command and print its output live. Stop the demo if the outcome is unexpected."""
        print(f"{self.directory.name}$ tallynode {shlex.join(arguments)}", flush=True)
        command, output = ["timeout", "120", *self._command(*arguments)], ""
        with subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, text=True) as done:
            for line in done.stdout or ():
                print(textwrap.indent(line.rstrip(), "    "), flush=True)
                output += line
        if done.returncode != exits or expect not in output:
            sys.exit(f"demo: expected exit {exits} and {expect!r}; got exit {done.returncode}")
        return output

    def _command(self, *arguments: str) -> list[str]:
        return [TALLYNODE, "--config", str(self.directory / "node.toml"), *arguments]


def trade(root: Path, cleanup: ExitStack) -> None:
    explain("Two nodes start on loopback. They share a mesh key, and the buyer dials the seller.")
    seller = Node(root / "seller", cleanup)
    buyer = Node(root / "buyer", cleanup, "--mesh-key", str(seller.directory / "mesh.psk"))
    (seller.directory / "shout.sh").write_text(SHOUT)
    (seller.directory / "shout.sh").chmod(0o700)
    (seller.directory / "runs.log").touch()
    (seller.directory / "spell.py").write_text(SPELL)
    if cause := why_unsupported():
        explain(f"The services get `sandbox = false`, because {cause}.")
    seller.configure(
        SELLER.replace("revision =", "sandbox = false\nrevision =") if cause else SELLER
    )
    buyer.configure(BUYER + seller.run("id").stdout)
    seller.start()
    buyer.start()
    buyer.show("describe", "seller", expect="shout")

    explain("The buyer orders a free task.")
    buyer.show("buy", "seller", "echo", "hello", "--task-id", "free", expect="hello")
    explain("The buyer pays for a task. The money is mock money, which has no value.")
    buyer.show("buy", "seller", "shout", "hello", "--task-id", "paid", expect="HELLO")

    explain("A typed service refuses input that does not fit, before anything is paid.")
    buyer.show("buy", "seller", "spell", "-i", "wrod=tally", exits=1, expect="'word' is missing")
    explain("Its price is metered: the buyer pays 5000, sees each letter live, and is charged 50.")
    spell = ("buy", "seller", "spell", "-i", "word=tally", "--task-id", "typed", "--follow")
    buyer.show(*spell, expect="T\nA\nL\nL\nY")
    buyer.show("order", "show", "seller", "typed", expect=" 50 musd")

    explain("A slow paid task starts, and the seller is killed with SIGKILL while it runs.")
    slow = ("buy", "seller", "shout", "take your time", "--task-id", "slow")
    buyer.show(*slow, "--no-wait")
    runs = seller.directory / "runs.log"
    wait_for("the task to start", lambda: "slow" in runs.read_text())
    seller.process.kill()
    seller.process.wait(60)

    explain(
        "The seller restarts. The same command resumes the order, and nothing is paid or run twice."
    )
    seller.start()
    buyer.show(*slow, exits=1, expect="interrupted")
    if (count := runs.read_text().split().count("slow")) != 1:
        sys.exit(f"demo: the task was started {count} times")
    print(f"    (the script's own log shows {count} start)")

    explain("The payment is not lost: it waits in the unresolved queue.")
    seller.show("unresolved", expect="outcome_unknown")

    explain("The seller's operator refunds the task. A signed note then settles the buyer's order.")
    seller.show("task", "refund", json.loads(buyer.run("id", "--json").stdout)["node_id"], "slow")
    wait_for("the refund note", lambda: buyer.run("unresolved", "--check").returncode == 0)
    buyer.show("order", "list", expect="refunded")
    use_market(seller, buyer)


def use_market(host: Node, guest: Node) -> None:
    client, writer = ("--as", "shop", "--at", "seller"), ("--as", "writer")
    explain("The seller also hosts a market, for work that is reviewed. Each node adds a profile.")
    guest.show("market", "profile", "add", "shop", "--at", "seller")
    host.show("market", "profile", "add", "writer")
    explain("The market's operator credits the shop.")
    host.show("market", "deposit", "shop", "1000")
    explain("The shop posts a listing over the mesh, in a request signed with its node's key.")
    listing = guest.show("market", "post", "Name our teapot", "--price", "300", *client).split()[1]
    explain("The writer applies.")
    task = host.show("market", "apply", listing, "I know teapots", *writer).split()[1]
    explain("The shop awards the listing, which puts the price on hold.")
    guest.show("market", "do", task, "approve", *client, expect="TASK_STATE_WORKING")
    explain("The writer delivers.")
    host.show("market", "do", task, "deliver", "Old Faithful", *writer, expect="for review")
    explain("The shop accepts, and the ledger pays the writer.")
    guest.show("market", "do", task, "accept", *client, expect="TASK_STATE_COMPLETED")
    host.show("market", "balance", *writer, expect="available:  300")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tallynode-") as root, ExitStack() as cleanup:
        trade(Path(root), cleanup)
    explain("Both daemons are stopped, and their directories are removed.")
