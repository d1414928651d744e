"""Two headers with which a tallynode that knows an offer reserves and gets a quote in one call."""

from tallynode.wire.rpc.frames import Headers

# On a prepare: the hash of an offer. Nothing is reserved unless that is still the one described.
OFFER_HEADER = "tally-offer"
# On a quote request: a task id. Its `input_hash` is then that task's commitment, since the
# purchase hash was not yet known. The quote is bound to the purchase hash all the same.
TASK_HEADER = "tally-task"


def read(headers: Headers, name: str) -> str | None:
    return next((value.decode(errors="replace") for key, value in headers if key == name), None)
