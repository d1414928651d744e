"""The guide "Buy from Python", run as a reader runs it."""

import subprocess
import sys

from tests.support import manual
from tests.support.daemon import service

BLOCKING = "guide/python.md#buy-one-task-follow-one-and-buy-many"


def test_the_programs_print_what_the_guide_shows(daemons, tmp_path):
    summarize = service("summarize", 2500, command=["cut", "-d", " ", "-f", "1-3"])
    seller, buyer = daemons("seller", [summarize]), daemons("buyer")
    buyer.peers = [seller.start().as_peer()]
    buyer.start()

    def run(link):
        [program] = manual.blocks(link, "python")
        assert len(program.splitlines()) < 30
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)

    [shown] = manual.blocks(BLOCKING, "console")
    assert run(BLOCKING) == shown.removeprefix("$ python buy.py\n")
    assert run("guide/python.md#use-asyncio-or-trio") == "bought from an\n"
