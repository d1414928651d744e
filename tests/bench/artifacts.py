"""One artifact there and back between two daemons: `python -m tests.bench.artifacts [MiB]`."""

import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from blake3 import blake3

from tallynode.node.cli.support.attachments import with_inputs
from tallynode.node.cli.support.invocation import Invocation
from tallynode.wire.admin import orders
from tests.bench.cpu import cpu_seconds
from tests.support.daemon import Daemon
from tests.support.large_files import MIB, echo_service, make_file, memory_mib, ref_of_file


def plain_copy(source, target):
    """The floor: through loopback TCP in the clear, then synced and hashed."""
    with socket.create_server(("127.0.0.1", 0)) as listener, open(source, "rb") as file:

        def send():
            with socket.create_connection(listener.getsockname()) as out:
                out.sendfile(file)

        sender, hasher = threading.Thread(target=send), blake3()
        sender.start()
        with listener.accept()[0] as stream, open(target, "wb", buffering=0) as copy:
            while data := stream.recv(MIB):
                copy.write(data)
                hasher.update(data)
            os.fsync(copy.fileno())
        sender.join()
    os.unlink(target)


def invocation_for(daemon):
    invocation = Invocation(as_json=True)
    invocation.config_option = str(daemon.config)
    return invocation


def round_trip_steps(invocation, buyer, seller, root):
    """Return, by name, the steps that take `root/input` to the seller and `root/output` back."""
    call = invocation.daemon.call
    request, order = orders.PrepareRequest(seller, "echo", "", "t"), orders.OrderKey(seller, "t")

    def upload():
        uploaded = with_inputs(invocation, request, [str(root / "input")], prompt="", pairs=())
        request.attachments = uploaded.attachments

    def run():
        for step in (orders.PURCHASE, orders.SUBMIT):
            call(step, order)
        while call(orders.STATUS, order).state != "completed":
            time.sleep(0.02)

    return {
        "Command to daemon": upload,
        "Buyer to provider": lambda: call(orders.PREPARE, request),
        "Check, run `head`, store": run,
        "Provider to buyer": lambda: call(orders.FETCH, order),
        "Daemon to command": lambda: buyer.json(
            "order", "fetch", seller, "t", "-o", root / "output", timeout=600
        ),
    }


def main(mebibytes):
    root = Path(tempfile.mkdtemp(prefix="tallynode-bench-"))
    seller, buyer = Daemon(root / "seller", [echo_service(25)]), Daemon(root / "buyer")
    buyer.peers = [seller.as_peer()]
    try:
        _, result = make_file(root / "input", mebibytes)
        pids = [daemon.start().process.pid for daemon in (seller, buyer)]
        buyer.json("describe", "seller")
        idle = [memory_mib(pid, "VmRSS") for pid in pids]
        invocation = invocation_for(buyer)
        print("| Step | MiB/s | Seconds | Daemons' processor seconds |\n|---|---|---|---|")
        with closing(invocation.daemon):
            for name, step in {
                "Floor: a plain copy": lambda: plain_copy(root / "input", root / "copy"),
                **round_trip_steps(invocation, buyer, "seller", root),
            }.items():
                began, used = time.perf_counter(), cpu_seconds(pids)
                step()
                secs, used = time.perf_counter() - began, cpu_seconds(pids) - used
                print(f"| {name} | {mebibytes / secs:.0f} | {secs:.1f} | {used:.1f} |", flush=True)
        assert ref_of_file(root / "output") == result
        for daemon, before in zip((seller, buyer), idle, strict=True):
            growth = memory_mib(daemon.process.pid, "VmHWM") - before
            print(f"The {daemon.name}'s resident memory grew by {growth:.0f} MiB at its peak.")
    finally:
        seller.close()
        buyer.close()
        shutil.rmtree(root)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1024)
