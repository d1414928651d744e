"""The `command` executor: one process for each task."""

import trio
from attrs import evolve

from tallynode.node.executors import outcomes
from tallynode.node.executors.capture import capture
from tallynode.node.executors.launcher import Job, Outcome
from tallynode.node.executors.process import Spawner, SpawnFailed, describe_exit
from tallynode.node.executors.spool import Spool, unstored


def _attachments(job: Job) -> dict[str, str]:
    paths = [it.path for it in job.attachments]
    numbered = {f"TALLYNODE_ATTACHMENT_{n}": path for n, path in enumerate(paths, 1)}
    return numbered | {"TALLYNODE_ATTACHMENTS": "\n".join(paths)} if paths else {}


async def run_command(spawner: Spawner, job: Job, cancel: trio.Event) -> Outcome:
    prompt = job.prompt.encode()
    variables = {
        "TALLYNODE_TASK_ID": job.task_id,
        "TALLYNODE_SERVICE": job.service,
        "TALLYNODE_REVISION": job.revision,
        **_attachments(job),
    }
    await spawner.take_turn()
    if cancel.is_set():
        return outcomes.WITHDRAWN
    program = job.program
    try:
        child = spawner.spawn(program.argv, program.directory, variables, program.max_memory_bytes)
    except SpawnFailed as error:
        return outcomes.not_started(str(error))
    spool = Spool(job.result_file) if job.result_file else None
    captured = await capture(
        child,
        prompt,
        deadline=trio.current_time() + job.timeout_secs,
        max_output_bytes=job.max_output_bytes,
        on_overflow="stop",
        cancel=cancel,
        spool=spool,
    )
    if spool and spool.size and captured.returncode == 0:
        await spool.write(captured.output)
    if cancel.is_set():
        ending = outcomes.CANCELLED
    elif spool and spool.fault:
        ending = unstored(spool.fault)
    elif captured.cut_short == "deadline":
        ending = outcomes.timed_out(job)
    elif captured.cut_short == "overflow":
        ending = outcomes.too_much_output(job)
    elif spawner.closed:  # We signalled it, so even exit 0 does not say that the work is whole.
        ending = outcomes.STOPPED
    elif captured.returncode == 0 and spool and spool.size:
        ending = Outcome("completed", in_file=True)
    elif captured.returncode == 0:
        ending = Outcome("completed", captured.output)
    else:
        ending = Outcome("failed", error=describe_exit(captured.returncode))
    return evolve(ending, log=captured.stderr_tail)
