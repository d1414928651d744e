"""The time that the sandbox adds to a `command` task."""

import tempfile
import time
from pathlib import Path
from statistics import median

import trio

from tallynode.config.load import load
from tallynode.node.executors.launcher import Job
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.provider.catalog import Catalog
from tests.bench.report import figure, print_table
from tests.support.daemon import Daemon, service
from tests.support.external import require_sandbox

TASKS_PER_REPEAT = 100


async def _milliseconds(config, tasks):
    """Run the services' tasks in turn, so that a change in the machine's load affects each."""
    catalog = Catalog(config)
    times = {name: [] for name in catalog.described}
    async with open_local_launcher(config.directory) as launcher:
        for number in range(tasks):
            for name, terms in catalog.described.items():
                job = Job(
                    program=catalog.program(terms.executor_spec),
                    **dict.fromkeys(("id", "task_id", "prompt"), str(number)),
                    service=name,
                    revision="r1",
                    context_refs=(),
                    tags=(),
                    timeout_secs=60,
                    max_output_bytes=100,
                )
                began = time.perf_counter()
                outcome = await launcher.run(job, trio.Event())
                times[name].append(1000 * (time.perf_counter() - began))
                assert outcome.output == job.prompt.encode(), outcome
    return {name: median(values) for name, values in times.items()}


def sandbox(options):
    """Running a command with and without the sandbox, with no purchase around it."""
    require_sandbox()
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        node = Daemon(Path(directory, "seller"))
        node.services = [
            service("confined", command=["/bin/cat"]),
            service("unconfined", command=["/bin/cat"], sandbox=False),
        ]
        node.write_config()
        times = trio.run(_milliseconds, load(node.config), TASKS_PER_REPEAT * options.repeats)
    rows = [(name, figure(value)) for name, value in times.items()]
    print_table("Running `cat` as a task", ("Service", "Milliseconds"), rows)
    added = times["confined"] - times["unconfined"]
    return [("The time that the sandbox adds to a command", f"{figure(added)} ms")]
