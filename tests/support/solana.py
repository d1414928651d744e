"""Solana in this process: LiteSVM with USDC's mint, and the x402 package's client and facilitator.

Neither the client nor the facilitator is given an RPC client, so neither can reach a network.
"""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from solders.account import Account
from solders.keypair import Keypair
from solders.litesvm import LiteSVM
from solders.pubkey import Pubkey
from solders.token import ID as TOKEN_PROGRAM
from solders.token.associated import get_associated_token_address
from solders.transaction import VersionedTransaction
from solders.transaction_metadata import FailedTransactionMetadata
from x402 import x402FacilitatorSync
from x402.mechanisms.svm.exact import client, facilitator
from x402.mechanisms.svm.signers import FacilitatorKeypairSigner, KeypairSigner
from x402.schemas import PaymentPayload, PaymentRequirements

from tests.support.settling import SOLANA, MemoryFacilitator

_MINT = Pubkey.from_string(SOLANA.asset)


def _run(function, transaction):
    parsed = VersionedTransaction.from_bytes(base64.b64decode(transaction))
    # After LiteSVM has run a program, SQLite compares a float with an integer wrongly in the same
    # thread. So each run has a thread of its own.
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(function, parsed).result()
    if isinstance(outcome, FailedTransactionMetadata):
        raise RuntimeError(str(outcome.err()))
    return str(parsed.signatures[0])


class _Signer(FacilitatorKeypairSigner):
    """`unconfirmed` is the number of waits for a confirmation that are still to time out."""

    def __init__(self, svm, keypairs):
        super().__init__(keypairs)
        self._svm, self.unconfirmed = svm, 0

    def _get_client(self, network):
        raise AssertionError("the facilitator must not use an RPC node")

    def simulate_transaction(self, tx_base64, network):
        _run(self._svm.simulate_transaction, tx_base64)

    def send_transaction(self, tx_base64, network):
        return _run(self._svm.send_transaction, tx_base64)

    def confirm_transaction(self, signature, network):
        if self.unconfirmed:
            self.unconfirmed -= 1
            raise RuntimeError("the confirmation timed out")


class Solana(MemoryFacilitator):
    """The chain, and its facilitator, which has two fee payers."""

    def __init__(self):
        super().__init__(None)
        self._svm, keypairs = LiteSVM(), [Keypair(), Keypair()]
        self.fee_payers = [str(keypair.pubkey()) for keypair in keypairs]
        for keypair in keypairs:
            self._svm.airdrop(keypair.pubkey(), 10**9)
        self._write(_MINT, struct.pack("<36xQB?36x", 10**12, SOLANA.decimals, True))
        self.signer, self._core = _Signer(self._svm, keypairs), x402FacilitatorSync()
        self._core.register([SOLANA.network], facilitator.ExactSvmScheme(self.signer))

    def wallet(self, funds=0):
        """Return a new keypair that has a token account."""
        owner = (keypair := Keypair()).pubkey()
        data = struct.pack("<32s32sQ36xB56x", bytes(_MINT), bytes(owner), funds, 1)
        self._write(get_associated_token_address(owner, _MINT), data)
        return keypair

    def balance(self, keypair):
        account = self._svm.get_account(get_associated_token_address(keypair.pubkey(), _MINT))
        return int.from_bytes(account.data[64:72], "little")

    def sign(self, keypair, requirements):
        """Return the bytes of the payload with which the official client pays the requirements."""
        latest = SimpleNamespace(blockhash=self._svm.latest_blockhash())
        scheme = client.ExactSvmScheme(KeypairSigner(keypair))
        scheme._get_client = lambda network: SimpleNamespace(
            get_account_info=lambda address: SimpleNamespace(value=self._svm.get_account(address)),
            get_latest_blockhash=lambda: SimpleNamespace(value=latest),
        )
        inner = scheme.create_payment_payload(PaymentRequirements.model_validate_json(requirements))
        payload = {"x402Version": 2, "accepted": json.loads(requirements), "payload": inner}
        return json.dumps(payload).encode()

    def work(self, route, body):
        if route == "supported":
            result = self._core.get_supported()
        else:
            result = getattr(self._core, route)(
                PaymentPayload.model_validate(body["paymentPayload"]),
                PaymentRequirements.model_validate(body["paymentRequirements"]),
            )
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    def _write(self, address, data):
        self._svm.set_account(address, Account(10**9, data, TOKEN_PROGRAM))
