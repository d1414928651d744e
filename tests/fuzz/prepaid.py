"""Fuzz targets for `tally.prepaid`: its requests and replies, vouchers and statements."""

from tallynode.wire.a2a import reasons
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import funding, prepaid
from tests.fuzz.bodies import BRIEF, HASH, NOW, from_text, in_msgpack, signed_again
from tests.fuzz.harness import ALICE, BOB, Target
from tests.fuzz.mutations import as_msgpack

ASSET = {"network": "mock:net", "asset": "musd"}
VOUCHER = prepaid.write_voucher(
    prepaid.Voucher(
        object="tally.prepaid.voucher@1",
        payer=ALICE.entity_id.hex(),
        provider=BOB.entity_id.hex(),
        commitment=HASH,
        amount="5",
        epoch=0,
        nonce="nonce",
        **ASSET,
    ),
    ALICE,
)
STATEMENT = prepaid.write_statement(
    ALICE, payer=ALICE.entity_id, provider=BOB.entity_id, balance=5, now_ns=NOW, **ASSET
)
REQUESTS = [
    prepaid.TopUpRequest(prepaid.top_up_brief("id", amount=5, **ASSET)),
    prepaid.VoucherCall(BRIEF, VOUCHER),
    prepaid.Comparison(STATEMENT, "-5", "receipt"),
]


def _request(data):
    match load(data, prepaid.ANY_REQUEST):
        case prepaid.TopUpRequest(brief):
            prepaid.top_up_asset(brief)
            funding.amount_in(brief.revision or "")
        case prepaid.VoucherCall(brief, voucher):
            reasons.invalid_brief(brief)
            prepaid.read_voucher(voucher)
        case prepaid.Comparison(statement):
            _statement(statement)


def _statement(text):
    int(prepaid.read_statement(text).balance)


TARGETS = {
    "prepaid request": Target(_request, [dump(request) for request in REQUESTS], as_msgpack),
    "voucher": Target(prepaid.read_voucher, [VOUCHER], signed_again),
    "statement": Target(from_text(_statement), [STATEMENT.encode()], signed_again),
    "voucher refusal": in_msgpack(prepaid.VoucherRefusal, prepaid.VoucherRefusal("busy", "why")),
    "account reply": in_msgpack(
        prepaid.AccountReply,
        prepaid.AccountReply(STATEMENT, True, prepaid.AccountTerms("payee", 0, False)),
    ),
}
