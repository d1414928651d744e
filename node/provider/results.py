"""What a job's ending means for its task, in a form that a status reply can carry. Pure."""

from contextlib import suppress

from blake3 import blake3

from tallynode.journal.admissions import ExecutorSpec
from tallynode.node.executors.launcher import Outcome
from tallynode.node.provider.events import Ended
from tallynode.wire.a2a.bodies import fits_reply
from tallynode.wire.a2a.documents import OUTCOME_UNKNOWN, Brief, Record, State
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.artifacts import ref_of

_LATEST_TIME = 10**10 - 1  # As many digits as any `updated_at` that the reply will carry.
_SHORTEST_ERROR_BYTES = 32


def fits_status(brief: Brief, state: State) -> bool:
    return fits_reply(Record(brief, state, _LATEST_TIME))


def _completed(brief: Brief, output: bytes, recipe: ExecutorSpec) -> State:
    # A worker's result is a JSON string, so a newline at its end was meant.
    result = output.removesuffix(b"\n") if recipe.executor == "command" else output
    with suppress(UnicodeDecodeError):
        state = State("completed", result_ref=result.decode())
        if fits_status(brief, state):
            return state
    return State("completed", result_ref=ref_of(blake3(output).hexdigest()))


def _failed(brief: Brief, error: str) -> State:
    state = State("failed", error=shorten(error))
    if fits_status(brief, state):
        return state
    return State("failed", error=shorten(error, _SHORTEST_ERROR_BYTES))  # Escapes swelled it.


def event_for(
    ending: Outcome, brief: Brief, recipe: ExecutorSpec, digest: str | None = None
) -> Ended:
    """`digest` is that of an output which is a file."""
    match ending.kind:
        case "completed" if digest:
            return Ended(State("completed", result_ref=ref_of(digest)), ending.log)
        case "completed":
            return Ended(_completed(brief, ending.output, recipe), ending.log)
        case "failed":
            return Ended(_failed(brief, ending.error), ending.log, recipe.refund_on_failure)
        case "not_started":
            return Ended(_failed(brief, ending.error), ending.log, refund=True)
        case "cancelled":
            return Ended(State("cancelled"), ending.log, refund=ending.unseen)
        case "lost":
            return Ended(State("interrupted", detail=OUTCOME_UNKNOWN), ending.log)
