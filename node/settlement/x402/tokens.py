"""The bearer tokens of hosted facilitators, which are signed anew for each request."""

import secrets
import uuid
from urllib.parse import urlsplit

from tallynode.config.model import FacilitatorAuth

LIFETIME_SECS = 120  # Both Coinbase and PayAI use this lifetime.


def sign_token(auth: FacilitatorAuth, method: str, url: str, now_secs: int) -> str:
    """Return the JWT for one request. Coinbase's token is valid only for this method and URL."""
    import jwt  # This is in the `x402` extra.

    headers = {"kid": auth.key_id}
    claims: dict[str, object] = {"sub": auth.key_id, "exp": now_secs + LIFETIME_SECS}
    if auth.kind == "cdp":
        parts = urlsplit(url)
        headers["nonce"] = f"{secrets.randbelow(10**16):016d}"
        uri = f"{method} {parts.netloc}{parts.path}"
        claims |= {"iss": "cdp", "aud": None, "nbf": now_secs, "uris": [uri]}
    else:
        claims |= {"iss": "payai-merchant", "iat": now_secs, "jti": str(uuid.uuid4())}
    return jwt.encode(claims, auth.key, algorithm=auth.algorithm, headers=headers)
