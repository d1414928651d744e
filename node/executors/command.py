"""The `command` executor, which starts one process for each task."""

import shutil
from pathlib import Path

import trio
from msgspec.structs import replace

from tallynode.node.executors import outcomes
from tallynode.node.executors.capture import capture
from tallynode.node.executors.launcher import (
    READY,
    Began,
    Job,
    Outcome,
    Program,
    ProgramState,
    Report,
)
from tallynode.node.executors.process import Spawner, SpawnFailed, describe_exit
from tallynode.node.executors.spool import Spool


def command_state(program: Program) -> ProgramState:
    """Return whether the command's program is still there, and can be executed."""
    name = program.argv[0]
    path = str(Path(program.directory, name)) if "/" in name else name
    if shutil.which(path, path=dict(program.env).get("PATH")):
        return READY
    return ProgramState("failing", f"the program {path!r} is missing, or is not executable")


def _attachment_variables(job: Job) -> dict[str, str]:
    paths = [attachment.path for attachment in job.attachments]
    numbered = {f"TALLYNODE_ATTACHMENT_{n}": path for n, path in enumerate(paths, 1)}
    return numbered | {"TALLYNODE_ATTACHMENTS": "\n".join(paths)} if paths else {}


async def run_command(spawner: Spawner, job: Job, cancel: trio.Event, report: Report) -> Outcome:
    """Give the prompt to a new process on standard input, and take its output as the result."""
    prompt = job.prompt.encode()
    variables = {
        "TALLYNODE_TASK_ID": job.task_id,
        "TALLYNODE_SERVICE": job.service,
        "TALLYNODE_REVISION": job.revision,
        **_attachment_variables(job),
    }
    await spawner.wait_for_turn()
    if cancel.is_set():
        return outcomes.WITHDRAWN
    try:
        child = spawner.spawn(job.program, variables)
    except SpawnFailed as error:
        return outcomes.not_started(str(error))
    report(Began())
    spool = Spool(job.result_file) if job.result_file else None
    captured = await capture(
        child,
        prompt,
        deadline=trio.current_time() + job.timeout_secs,
        max_output_bytes=job.max_output_bytes,
        on_overflow="stop",
        cancel=cancel,
        spool=spool,
        report=report,
    )
    if spool and spool.size and captured.returncode == 0:
        await spool.write(captured.output)  # The end of an output whose start is in the file.
    if cancel.is_set():
        outcome = outcomes.CANCELLED
    elif spool and spool.error:
        outcome = outcomes.not_stored(spool.error)
    elif captured.stopped_by == "deadline":
        outcome = outcomes.timed_out(job)
    elif captured.stopped_by == "overflow":
        outcome = outcomes.too_much_output(job)
    elif spawner.closed:
        # The stopping daemon signalled the process, so even status 0 may mean unfinished work.
        outcome = outcomes.STOPPED
    elif captured.returncode == 0 and spool and spool.size:
        outcome = Outcome("completed", in_file=True)
    elif captured.returncode == 0:
        outcome = Outcome("completed", captured.output)
    else:
        outcome = Outcome("failed", error=describe_exit(captured.returncode))
    return replace(outcome, log=captured.stderr_tail)
