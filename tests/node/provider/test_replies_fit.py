"""Whatever brief is admitted, each reply about it fits the one packet that Net reads."""

from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from tallynode.config.model import Price
from tallynode.config.values import MAX_NAME_BYTES
from tallynode.node.executors.launcher import Outcome
from tallynode.node.provider.launch import event_for
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.bodies import MAX_BRIEF_BYTES, MAX_REPLY_BYTES, wrap
from tallynode.wire.a2a.documents import Brief, Record, Reservation
from tallynode.wire.json_codec import encode
from tests.support.memory import service
from tests.support.trading import EXECUTOR_SPEC, brief, trading

# They differ in how much escaping and wrapping swell them.
CHARACTERS = st.sampled_from('z0"\1\n😀')
TEXT = st.builds(str.__mul__, CHARACTERS, st.integers(0, 2500))


@given(CHARACTERS, st.just(0) | st.integers(0, 1300), TEXT, st.binary(max_size=2))
def test_every_ending_fits_a_status_reply(character, spare, text, tail):
    room = MAX_BRIEF_BYTES - len(encode(Brief("t", ""))) - spare
    work = Brief("t", character * (room // (len(encode(character)) - 2)))
    assert reasons.invalid_brief(work) is None
    for kind in ("completed", "failed", "not_started", "cancelled", "lost"):
        state = event_for(Outcome(kind, text.encode() + tail, text), work, EXECUTOR_SPEC).outcome
        assert len(wrap(Record(work, state, 9_999_999_999))) <= MAX_REPLY_BYTES
        if kind == "completed" and not state.result_ref.startswith("blob:"):
            assert state.result_ref.encode() == (text.encode() + tail).removesuffix(b"\n")


@trading
async def test_a_reservation_fits_its_reply_with_the_longest_names_and_task_id(nodes):
    name = "z" * MAX_NAME_BYTES
    price = Price("mock:net", "musd", 2**128 - 1, "z" * 128)
    _, client = await nodes.raw_pair(evolve(service(name), price=price))
    for escaped in (0, 40, 85, 130, 160):
        lengths = range(512 - escaped, -1, -1)
        works = (brief(name, "", "\1" * escaped + "z" * length) for length in lengths)
        if (
            work := next(
                (candidate for candidate in works if reasons.invalid_brief(candidate) is None), None
            )
        ) is not None:
            reservation = await client.prepare(work)
            assert isinstance(reservation, Reservation)
            assert len(wrap(reservation)) <= MAX_REPLY_BYTES
