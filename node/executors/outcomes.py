"""The outcomes that commands, workers and the runner have in common."""

from tallynode.node.executors.launcher import Job, Outcome

CANCELLED = Outcome("cancelled")
WITHDRAWN = Outcome("cancelled", unseen=True)
STOPPED = Outcome("lost", error="the node stopped while the task ran", stopped=True)
NO_RESULT_FILE = Outcome("failed", error="the worker named a result_file that is no regular file")


def not_started(why: str) -> Outcome:
    return Outcome("not_started", error="the task could not be started", log=why)


def timed_out(job: Job) -> Outcome:
    return Outcome("failed", error=f"timed out after {job.timeout_secs} s", limit="time")


def too_much_output(job: Job) -> Outcome:
    error = f"output is over the limit of {job.max_output_bytes} bytes"
    return Outcome("failed", error=error, limit="output")


def not_stored(cause: str) -> Outcome:
    return Outcome("failed", error=f"the result could not be stored: {cause}")
