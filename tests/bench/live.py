"""How long progress and partial output take from a task to each kind of follower."""

import json
import re
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import trio
from mcp import Client as McpClient
from mcp import StdioServerParameters

from tallynode.client import Client
from tests.bench.report import figure, print_table
from tests.support.daemon import TALLYNODE, service
from tests.support.gateway import Gateway, message
from tests.support.netnode import Rig

REPORTS_PER_REPEAT = 20
# Each report holds the time at which it was made. The first second lets the follower connect.
FUNCTION = """
import time

def clock(prompt, task):
    time.sleep(1)
    for _ in range(int(prompt) // 2):
        time.sleep(0.03)
        task.progress(0.5, f"<{time.monotonic()}>")
        time.sleep(0.03)
        yield f"<{time.monotonic()}>\\n"
    time.sleep(0.5)
"""


def _milliseconds(texts):
    return [
        1000 * (time.monotonic() - float(made))
        for text in texts
        for made in re.findall(r"<([0-9.]+)>", text)
    ]


def _printed(buyer, count, *arguments, then=None):
    command = [TALLYNODE, "--config", buyer.config, *arguments]
    delays = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        process.stdout.readline()  # This says that the command has reached the daemon.
        if then:
            then()
        while len(delays) < count:
            delays += _milliseconds([next(process.stdout)])
        process.terminate()
    return delays


def _client(buyer, count):
    with Client(buyer.directory) as client:
        events = client.start("seller", "clock", str(count)).events()
        return _milliseconds(event.text for event in events if event.type != "ended")


def _gateway(buyer, count):
    with closing(Gateway(buyer, "seller/clock").start()) as gateway:
        events = gateway.events("SendStreamingMessage", message=message("m", str(count)))
        return _milliseconds(map(json.dumps, events))


async def _mcp(buyer, count):
    delays = []

    async def progress(step, total, text):
        delays.extend(_milliseconds([text]))

    arguments = ["--config", str(buyer.config), "mcp"]
    async with McpClient(StdioServerParameters(command=TALLYNODE, args=arguments)) as client:
        work = {"peer": "seller", "service": "clock", "prompt": str(count), "wait_secs": 600}
        await client.call_tool("buy", work, progress_callback=progress)
    return delays


def live(options):
    """The time from a task's report to each kind of follower."""
    count = REPORTS_PER_REPEAT * options.repeats
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as directory,
        Rig(Path(directory)) as rig,
    ):
        entry = service("clock", 1, function="clock.py:clock")
        del entry["worker"]
        seller, buyer = rig.daemon([entry], "seller"), rig.daemon(name="buyer")
        (seller.directory / "clock.py").write_text(FUNCTION)
        buyer.peers = [seller.start().as_peer()]
        buyer.start()
        buy = "buy", "seller", "clock", str(count)
        # Without a task id, `watch` would first print the reports of the previous task.
        watched = "--task-id", "watched"
        delays = {
            "buy --follow": _printed(buyer, count, *buy, "--follow"),
            "watch": _printed(
                buyer, count, "watch", *watched, then=lambda: buyer.cli(*buy, *watched, "--no-wait")
            ),
            "Python client": _client(buyer, count),
            "Gateway": _gateway(buyer, count),
            "MCP": trio.run(_mcp, buyer, count),
        }
    assert {len(values) for values in delays.values()} == {count}, delays
    rows = [(name, figure(median(values)), figure(max(values))) for name, values in delays.items()]
    print_table("From a task's report to its follower", ("Follower", "Median ms", "Worst ms"), rows)
    return []
