"""Attachments and results in the in-memory cluster, and a service that works on real files."""

import random
from pathlib import Path

from blake3 import blake3

from tallynode.journal import artifacts
from tallynode.node.executors.launcher import Outcome, ignore_event
from tallynode.wire.a2a.documents import Brief
from tests.support.trading import SlowLauncher

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def ref_of(data):
    return f"blob:{blake3(data).hexdigest()}"


class FileLauncher(SlowLauncher):
    """The prompt `cat` returns the attachments as a file. `seen` has each launch's files."""

    def __init__(self):
        super().__init__()
        self.seen = []

    async def run(self, job, cancel, report=ignore_event):
        files = [(file.name, Path(file.path).read_bytes()) for file in job.attachments]  # noqa: ASYNC240
        self.seen.append(files)
        if job.prompt != "cat":
            return await super().run(job, cancel, report)
        self.jobs.append(job)
        Path(job.result_file).write_bytes(b"".join(data for _, data in files))  # noqa: ASYNC240
        return Outcome("completed", in_file=True)


async def pair(nodes, *services, **settings):
    """Start a seller with these settings, whose tasks read their files, and a buyer."""
    seller = await nodes.seller(*services, **settings)
    seller.launcher = FileLauncher()
    await seller.restart()
    return seller, await nodes.buyer(seller)


async def attached(buyer, files, prompt="cat", service="paid", task_id="t"):
    """Store the files at the buyer's node, and return the brief of a task that has them."""
    refs = [f"blob:{await buyer.node.artifact_store.keep(data)}" for data in files.values()]
    brief = Brief(task_id, prompt, tuple(refs), service=service)
    await buyer.node.requester.uploader.attach(brief, list(files))
    return brief


async def buy(buyer, seller, files, *arguments, **fields):
    brief = await attached(buyer, files, *arguments, **fields)
    return await buyer.node.requester.buy(seller.node_id, brief, wait=True)


async def fetch(buyer, order):
    content = await buyer.node.requester.fetch_result(order, recheck=True)
    return await content.read(0, content.size)


def stored(host):
    return host.node.journal.read(artifacts.everything)


def files_of(host):
    return sorted(p for p in (host.directory / "artifacts").rglob("*") if p.is_file())
