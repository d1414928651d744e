"""Stands in for the daemon: runs a command and a worker that do their best to outlive it."""

import sys
from pathlib import Path

import trio

from tallynode.node.executors.launcher import Job, Program
from tallynode.node.executors.local import open_local_launcher

SCRIPT = """trap '' TERM HUP
setsid env -i sh -c 'echo $$ >> pids; exec sleep 300' &
sleep 300 & echo $! >> pids
echo $$ >> pids; wait"""


async def main(directory):
    async with open_local_launcher(Path(directory)) as launcher, trio.open_nursery() as nursery:
        for kind in ("command", "worker"):
            job = Job(
                program=Program(kind=kind, argv=("sh", "-c", SCRIPT), directory=directory),
                id=kind,
                task_id=kind,
                service="s",
                revision="r",
                prompt="",
                context_refs=(),
                tags=(),
                timeout_secs=300,
                max_output_bytes=100,
            )
            nursery.start_soon(launcher.run, job, trio.Event())


trio.run(main, sys.argv[1])
