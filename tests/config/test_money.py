import base64
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallynode.config import money
from tallynode.config.errors import ConfigError
from tallynode.config.keys import write_key
from tallynode.config.load import load
from tallynode.config.model import Price, SpendLimit
from tallynode.config.tokens import WELL_KNOWN, Assets
from tallynode.node.systemd.secrets import close_secrets, named_secrets
from tallynode.wire.payments import units
from tests.support.settling import SOLANA

USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
PAYEE = "0x50b1fd4414392342e8124E051ca6DfA29F1A1976"
PRICE = f'{{ network = "eip155:8453", asset = "{USDC}", amount = "2500", pay_to = "{PAYEE}" }}'
KEY, TOKEN = "1f" * 32, "s3cret-token"
TOKEN_FILE = 'facilitator_token_file = "token"'
AUTH = 'facilitator_auth = { kind = "cdp", key_id = "id", key_file = "token" }'
REAL = f"""[node]
listen = "127.0.0.1:7450"
[payments]
settlement = "x402"
facilitator_url = "https://facilitator.example/"
facilitator_token_file = "token"
wallet_key_file = "wallet.key"
[[assets]]
network = "eip155:8453"
asset = "{USDC.lower()}"
eip712_name = "USDC"
rpc_url = "http://127.0.0.1:8545/s3cret"
[[spend]]
network = 'eip155:8453'
max_per_task = "0.25 USDC"
max_per_day = "10 usdc"
approve_above = 7
[[services]]
id = "work"
revision = "r1"
price = {PRICE}
command = ["cat"]
reservation_retention_secs = 60
"""


@pytest.fixture
def read(tmp_path):
    write_key(tmp_path / "identity.key", b"\1" * 32)
    write_key(tmp_path / "mesh.psk", b"\2" * 32)
    (tmp_path / "wallet.key").write_text(f"\ufeff0x{KEY}\r\n")
    (tmp_path / "token").write_text(f"{TOKEN}\n")

    def read(text=REAL):
        (tmp_path / "node.toml").write_text(text)
        return load(tmp_path / "node.toml")

    return read


def test_real_settlement(read):
    config = read()
    domain = (("name", "USDC"), ("version", "2"))
    assert config.services[0].prices == (Price("eip155:8453", USDC, 2500, PAYEE, domain),)
    assert config.spend == (SpendLimit("eip155:8453", USDC, 250_000, 10**7, approve_above=7),)
    assert config.facilitator.url == "https://facilitator.example"
    assert (config.facilitator.token, config.wallet.key.hex()) == (TOKEN, KEY)
    assert "s3cret" not in repr(config) and "\\x1f" not in repr(config.wallet)


def test_a_pasted_asset_may_have_blank_space_around_it(read):
    assert read(REAL.replace(USDC, f" {USDC} ")).spend == read().spend


def test_several_prices(read):
    other = f'{{ network = "{SOLANA.network}", amount = "1.5 USDC", pay_to = "Payee" }}'
    (service,) = read(REAL.replace(PRICE, f"[{PRICE}, {other}]")).services
    assert service.other_prices == (Price(SOLANA.network, SOLANA.asset, 1_500_000, "Payee"),)


def test_a_seller_may_choose_to_trust_the_facilitator(read):
    text = REAL.replace("rpc_url =", "#")
    assert read(text.replace("[payments]", "[payments]\ntrust_facilitator = true")).services


def test_several_rpc_nodes_and_a_block_tag(read):
    keys = 'confirmations = "safe"\nrpc_url = ["https://a.example", "https://b.example/s3cret"] #'
    config = read(REAL.replace("rpc_url =", keys))
    asset = config.assets.find("eip155:8453", USDC)
    assert asset.rpc_urls == ("https://a.example", "https://b.example/s3cret")
    assert asset.confirmations == "safe" and "s3cret" not in repr(config)


@pytest.mark.parametrize(
    ("chain", "key", "depth"), [(1, "", 2), (137, "", 3), (42161, "", 1), (1, "confirmations=1", 1)]
)
def test_the_default_depth_depends_on_the_chain(read, chain, key, depth):
    entry = f'network = "eip155:{chain}"\nasset = "USDC"\nrpc_url = "https://a.example"\n{key}'
    assert read(f"{REAL}[[assets]]\n{entry}").assets.known[-1].confirmations == depth


def test_the_manuals_example_loads(read, tmp_path):
    (tmp_path / "cdp.key").write_text(base64.b64encode(bytes(64)).decode())
    page = (Path(__file__).parents[2] / "docs/guide/real-money.md").read_text()
    text = "".join(re.findall(r"(?s)```toml\n(.*?)```", page)[:2])
    text = text.replace("0x…", PAYEE).replace("./summarize.sh", "cat")
    (price,) = read(f'[node]\nlisten = "127.0.0.1:0"\n{text}').services[0].prices
    assert (price.network, price.amount) == ("eip155:84532", 250_000)


def test_secrets_may_be_credentials(read, tmp_path, monkeypatch):
    (given := tmp_path / "credentials").mkdir()
    for name in ("wallet.key", "token"):
        (tmp_path / name).rename(given / name)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(given))
    assert (read().facilitator.token, read().wallet.key.hex()) == (TOKEN, KEY)
    (tmp_path / "wallet.key").write_text("2f" * 32)
    with pytest.raises(ConfigError, match="differs from the credential"):
        read()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("https://facilitator.example/", "http://facilitator.example", "only on loopback"),
        ("127.0.0.1:8545", "127.0.0.1.example", "only on loopback"),
        ("facilitator.example/", "me:s3cret@facilitator.example", "no query, user or password"),
        ("facilitator_", "# ", "needs facilitator_url"),
        ('wallet_key_file = "wallet.key"', "", "needs wallet_key_file"),
        ('"wallet.key"', f'"{KEY}"', "names no file"),
        ('"wallet.key"', '"token"', "must be 64 hex digits"),
        ('wallet_key_file = "wallet.key"', 'wallet_signer = ["cat"]', "wallet_address: is missing"),
        (PRICE, '{ network = "mock:net", asset = "musd", amount = "1" }', "beside real"),
        ("'eip155:8453'", "'mock:net'", "beside real"),
        ("'eip155:8453'", "'base'", "CAIP-2"),
        ("'eip155:8453'", "'eip155:5'", "does not name exactly one known asset"),
        (f', pay_to = "{PAYEE}"', "", "pay_to (service 'work'): is missing"),
        (PAYEE, f"0x{KEY}", "40 hex digits"),
        (PAYEE, PAYEE[:-1] + "7", "wrong checksum"),
        (PAYEE, USDC, "token's own address"),
        (PRICE, f"[{PRICE}, {PRICE}]", "second price"),
        (PRICE, "[]", "from 1 to 8"),
        ('"2500"', '"0.25"', 'write it as "0.25 USDC"'),
        ('"2500"', '"0,25 USDC"', 'must be written as "0.25 USDC"'),
        ('"2500"', '"0.25 DAI"', "is in DAI"),
        ('"2500"', '"0.0000001 USDC"', "finer than the smallest unit, 0.000001 USDC"),
        (USDC.lower(), PAYEE, "symbol: is missing"),
        ("rpc_url =", "confirmations = 2 #", "needs rpc_url"),
        ("rpc_url =", 'confirmations = "safe" #', "confirmations: needs rpc_url"),
        ("rpc_url =", 'confirmations = "latest"\nrpc_url =', 'a number, "safe" or "finalized"'),
        ("rpc_url =", "#", "set trust_facilitator = true"),
        ("rpc_url =", "rpc_url = [] #", "a list of 1 to 8"),
        (PRICE, '{ network = "xrpl:0", amount = "1 XRP", pay_to = "r" }', "XRPL is not supported"),
        ("[payments]", "[payments]\nfacilitator_auth = {}", "keep one"),
        (TOKEN_FILE, AUTH.replace("cdp", "aws"), 'must be "cdp" (Coinbase) or "payai"'),
        (TOKEN_FILE, AUTH.replace("key_id", "keyid"), "did you mean `key_id`"),
        (TOKEN_FILE, AUTH, "secret of a CDP API key"),
        (TOKEN_FILE, AUTH.replace("cdp", "payai"), "secret of a PayAI API key"),
        ("[[spend]]", '[market]\nmin_payout = "5"\n[[spend]]', "only for a market in a real"),
    ],
)
def test_mistakes_are_named_and_secrets_are_not(read, old, new, expected):
    with pytest.raises(ConfigError) as caught:
        read(REAL.replace(old, new))
    assert expected in str(caught.value)
    assert "s3cret" not in str(caught.value) and KEY not in str(caught.value)


def test_secrets_of_any_name_are_closed_to_tasks(read, tmp_path):
    (tmp_path / "token").chmod(0o644)
    config = read()
    close_secrets(config.path, named_secrets(config))
    assert (tmp_path / "token").stat().st_mode & 0o077 == 0


def test_a_missing_extra_is_named(read, monkeypatch):
    monkeypatch.setattr(money, "_EXTRA_MODULES", ("httpx", "not_installed"))
    with pytest.raises(ConfigError, match=r"install --force .\.\[x402\]"):
        read()


def test_the_well_known_assets_agree_with_the_x402_package():
    from x402.mechanisms.evm.default_assets import DEFAULT_ASSETS

    ours = [asset for asset in WELL_KNOWN if asset.is_evm]
    assert [DEFAULT_ASSETS[asset.network][0] for asset in ours] == [
        {
            "asset": asset.asset,
            "decimals": asset.decimals,
            "symbol": asset.symbol,
            **dict(asset.extra),
        }
        for asset in ours
    ]


@given(st.integers(0, 2**128 - 1), st.integers(0, units.MAX_DECIMALS))
def test_any_amount_is_shown_and_read_exactly(amount, decimals):
    assert units.parse(units.show(amount, "USDC", decimals), "USDC", decimals) == amount


def test_amounts_as_shown():
    shown = [Assets().show("eip155:8453", USDC, n) for n in (250_000, 10**7, 1, 0, -1_500_000)]
    assert shown == ["0.25 USDC", "10 USDC", "0.000001 USDC", "0 USDC", "-1.5 USDC"]
    assert Assets().show("mock:net", "musd", 2500) == "2500 musd"
