"""Reads the facilitator's URL in [payments], and the credentials that this node shows there."""

import base64
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from tallynode.config import values
from tallynode.config.addresses import base_url
from tallynode.config.errors import ConfigError, how_to_install
from tallynode.config.model import FacilitatorAuth, FacilitatorSettings
from tallynode.config.table import Table
from tallynode.config.tokens import Asset
from tallynode.config.wallet import read_secret

# Coinbase refuses a smaller amount of USDC. A user measured this limit; Coinbase does not state it.
_CDP_SMALLEST_USDC = 1000

_KEY_FORMS = {
    "cdp": "must hold the secret of a CDP API key: 64 bytes in base64, or a P-256 key in PEM",
    "payai": "must hold the secret of a PayAI API key: an Ed25519 key, as PKCS#8 in base64",
}


def read_facilitator(table: Table) -> FacilitatorSettings | None:
    credentials = {"facilitator_token_file", "facilitator_auth"} & table.data.keys()
    if "facilitator_url" not in table and not credentials:
        return None
    url = table.required("facilitator_url", base_url, "there is no default")
    if not credentials:
        return FacilitatorSettings(url)
    if len(credentials) > 1:
        raise table.error(None, "has both facilitator_token_file and facilitator_auth; keep one")
    if "facilitator_auth" in table:
        if find_spec("jwt") is None:
            raise table.error("facilitator_auth", f"needs PyJWT; {how_to_install('x402')}")
        path, auth = _read_auth(table.table("facilitator_auth"))
        return FacilitatorSettings(url, token_file=path, auth=auth)
    path, token = read_secret(table, "facilitator_token_file")
    if not token or not token.isascii() or not token.isprintable() or " " in token:
        raise ConfigError(path, None, "must hold the token alone: one word of printable ASCII")
    return FacilitatorSettings(url, token, path)


def smallest_transfer(facilitator: FacilitatorSettings, asset: Asset) -> int:
    """Return the smallest amount of an asset that the facilitator is known to settle."""
    is_cdp = facilitator.auth is not None and facilitator.auth.kind == "cdp"
    return _CDP_SMALLEST_USDC if is_cdp and asset.symbol == "USDC" else 1


def _read_auth(table: Table) -> tuple[Path, FacilitatorAuth]:
    from cryptography.exceptions import UnsupportedAlgorithm

    table.check_keys("facilitator_auth")
    kind = table.required("kind", _kind, 'write "cdp" for Coinbase, or "payai"')
    key_id = table.required("key_id", _key_id, "the facilitator shows the id beside the secret")
    path, secret = read_secret(table, "key_file")
    try:
        return path, FacilitatorAuth(kind, key_id, *_parse_key(kind, secret))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ConfigError(path, None, _KEY_FORMS[kind]) from None


def _parse_key(kind: str, secret: str) -> tuple[str, bytes]:
    """Return the JWT algorithm that the key signs with, and the key in PEM."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519

    if kind == "payai":
        der = base64.b64decode(secret.removeprefix("payai_sk_"), altchars="-_")
        key = serialization.load_der_private_key(der, None)
    elif secret.startswith("-----"):  # A PEM that was copied out of JSON has escaped line breaks.
        key = serialization.load_pem_private_key(secret.replace("\\n", "\n").encode(), None)
    elif len(pair := base64.b64decode(secret, validate=True)) == 64:
        key = ed25519.Ed25519PrivateKey.from_private_bytes(pair[:32])  # The public key follows.
    else:
        raise ValueError("the key has the wrong length")
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "EdDSA", pem
    is_p256 = isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1)
    if kind == "cdp" and is_p256:
        return "ES256", pem
    raise ValueError("the key is of the wrong type")


def _kind(value: object) -> Literal["cdp", "payai"]:
    found = values.string(value).strip().lower()
    if found not in _KEY_FORMS:
        raise ValueError(f'must be "cdp" (Coinbase) or "payai", not {values.show(value)}')
    return "cdp" if found == "cdp" else "payai"


def _key_id(value: object) -> str:
    found = values.text(256)(value).strip()
    if not found or not found.isascii() or not found.isprintable() or " " in found:
        raise ValueError("must be the id of the API key: one word of printable ASCII")
    return found
