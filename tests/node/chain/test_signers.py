import json
import os

import pytest

from tallynode.node.chain import wallet
from tallynode.node.chain.wallet import CannotSign, CommandSigner, KeySigner
from tallynode.wire.payments import evm
from tests.support.chain import TOKEN, Wallet

BUYER, OTHER = Wallet.named("buyer"), Wallet.named("seller")
IT = evm.Authorization(BUYER.address, OTHER.address, 2500, 10, 20, "0x" + "ab" * 32)


def reference(key=BUYER.key):
    from eth_account import Account

    return bytes(Account.sign_typed_data(key, full_message=evm.typed_data(TOKEN, IT)).signature)


def script(directory, text):
    return CommandSigner(("/bin/sh", "-c", text), directory, BUYER.address.lower())


async def test_a_key_signs_as_eth_account_does():
    assert BUYER.address == "0x42b2F1f4998CbA5BdA8Bd9Db8E74241a748ddc71"
    assert await KeySigner(BUYER.key).sign(TOKEN, IT) == reference()


async def test_a_command_gets_typed_data_and_may_answer_in_any_usual_form(tmp_path):
    good = reference()
    high_s = evm.CURVE_ORDER - int.from_bytes(good[32:64])
    for printed in (
        f"0x{good.hex()}\r\n",
        good.hex().upper(),
        (good[:64] + bytes([good[64] - 27])).hex(),
        (good[:32] + high_s.to_bytes(32) + bytes([55 - good[64]])).hex(),
    ):
        assert await script(tmp_path, f"cat > asked; printf '{printed}'").sign(TOKEN, IT) == good
    assert json.loads((tmp_path / "asked").read_text()) == evm.typed_data(TOKEN, IT)


async def test_a_command_that_fails_is_named_as_the_cause(tmp_path, monkeypatch):
    for text, cause in (
        (f"echo {reference().hex()}; exit 3", "exit status 3"),
        ("echo no", "130 hex digits"),
        ("exec yes", "more than 4096 bytes"),
        (f"echo {reference(OTHER.key).hex()}", f"not that of {BUYER.address}"),
        (f"echo {'ff' * 65}", "not that of"),
    ):
        with pytest.raises(CannotSign, match=cause):
            await script(tmp_path, text).sign(TOKEN, IT)
    with pytest.raises(CannotSign, match="could not be started"):
        await CommandSigner(("./absent",), tmp_path, BUYER.address).sign(TOKEN, IT)
    monkeypatch.setattr(wallet, "SIGN_SECS", 0.3)
    (tmp_path / "pid").touch()
    with pytest.raises(CannotSign, match="no signature in"):
        await script(tmp_path, "echo $$ > pid; exec sleep 60").sign(TOKEN, IT)
    for pid in (tmp_path / "pid").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)
