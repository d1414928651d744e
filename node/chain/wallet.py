"""Signs authorizations, either with a key that the daemon holds or by running a program."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import trio

from tallynode.wire import json_codec
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import CURVE_ORDER, Authorization, Token

SIGN_SECS = 30.0
MAX_SIGNERS_AT_ONCE = 8
MAX_OUTPUT_BYTES = 4096

# wallycore puts v before r and s, as Bitcoin does, and adds this to v.
_COMPRESSED_KEY_FLAG = 4
_SIGNATURE = re.compile(rb"(?:0[xX])?([0-9a-fA-F]{130})")


class CannotSign(Exception):
    """No signature was made, so nothing can be spent."""


class Signer(Protocol):
    """Signs EIP-3009 authorizations for one wallet."""

    address: str  # The address is written with its EIP-55 checksum.

    async def sign(self, token: Token, authorization: Authorization) -> bytes:
        """Return r, s and v in the form that a token contract accepts. Raises CannotSign."""


class KeySigner:
    """A signer whose private key is in the memory of the daemon."""

    def __init__(self, key: bytes) -> None:
        import wallycore

        self._key = key
        self.address = _address_of(wallycore.ec_public_key_from_private_key(key))

    async def sign(self, token: Token, authorization: Authorization) -> bytes:
        import wallycore

        flags = wallycore.EC_FLAG_ECDSA | wallycore.EC_FLAG_RECOVERABLE
        signature = wallycore.ec_sig_from_bytes(
            self._key, evm.signing_digest(token, authorization), flags
        )
        return bytes([*signature[1:], signature[0] - _COMPRESSED_KEY_FLAG])


def signer_of(token: Token, authorization: Authorization, signature: bytes) -> str | None:
    """Return the address whose key made this signature, or None if the signature is invalid."""
    import wallycore

    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    compact = bytes([signature[64] + _COMPRESSED_KEY_FLAG]) + signature[:64]
    try:
        key = wallycore.ec_sig_to_public_key(evm.signing_digest(token, authorization), compact)
    except ValueError:
        return None
    return _address_of(key)


def _address_of(compressed_key: bytes) -> str:
    import wallycore

    return evm.address_of(bytes(wallycore.ec_public_key_decompress(compressed_key)))


def _canonical(signature: bytes) -> bytes:
    """Return the signature with the lower value of s, and with a v of 27 or 28.

    Key services may give either of the two valid values of s, and may count v from 0. Token
    contracts accept only this form.
    """
    s, odd = int.from_bytes(signature[32:64], "big"), signature[64] in (1, 28)
    if CURVE_ORDER // 2 < s < CURVE_ORDER:
        s, odd = CURVE_ORDER - s, not odd
    return signature[:32] + evm.word(s) + bytes([27 + odd])


class CommandSigner:
    """A signer that runs a program, which reads typed data as JSON and prints a signature in hex.

    The program is a child of the daemon and never of the runner, so that tasks cannot reach it.
    """

    def __init__(self, argv: tuple[str, ...], directory: Path, address: str) -> None:
        self._argv = argv
        self._directory = directory
        self._slots = trio.Semaphore(MAX_SIGNERS_AT_ONCE)
        self.address = evm.checksummed(address)

    async def sign(self, token: Token, authorization: Authorization) -> bytes:
        try:
            with trio.fail_after(SIGN_SECS):
                async with self._slots:
                    output = await self._run(
                        json_codec.encode(evm.typed_data(token, authorization)) + b"\n"
                    )
        except trio.TooSlowError:
            raise CannotSign(f"the signer gave no signature in {SIGN_SECS:g} s") from None
        if (found := _SIGNATURE.fullmatch(output.strip())) is None:
            raise CannotSign("the signer printed something other than 130 hex digits")
        signature = _canonical(bytes.fromhex(found[1].decode()))
        if signer_of(token, authorization, signature) != self.address:
            raise CannotSign(f"the signer's signature is not that of {self.address}")
        return signature

    async def _run(self, request: bytes) -> bytes:
        try:
            child = await trio.lowlevel.open_process(
                self._argv, cwd=self._directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        except OSError as error:
            raise CannotSign(
                f"the signer {self._argv[0]} could not be started: {error.strerror}"
            ) from None
        assert child.stdin is not None and child.stdout is not None
        try:
            async with child.stdin, child.stdout:
                with suppress(trio.BrokenResourceError):
                    await child.stdin.send_all(request)
                await child.stdin.aclose()
                output = b""
                async for chunk in child.stdout:
                    if len(output := output + chunk) > MAX_OUTPUT_BYTES:
                        raise CannotSign(f"the signer printed more than {MAX_OUTPUT_BYTES} bytes")
            if (status := await child.wait()) != 0:
                raise CannotSign(f"the signer refused, with exit status {status}")
            return output
        finally:
            child.kill()
            with trio.move_on_after(1, shield=True):
                await child.wait()
