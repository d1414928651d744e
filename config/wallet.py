"""Reads the wallet in [payments], and the files that hold that table's secrets."""

import os
from pathlib import Path

from tallynode.config import programs, values
from tallynode.config.assets import evm_address
from tallynode.config.errors import ConfigError
from tallynode.config.files import read_text
from tallynode.config.keys import MAX_KEY_FILE_BYTES, credential_for
from tallynode.config.model import WalletSettings
from tallynode.config.table import Table
from tallynode.wire.payments.evm import CURVE_ORDER


def read_wallet(table: Table) -> WalletSettings | None:
    if "wallet_signer" in table:
        if "wallet_key_file" in table:
            raise table.error(None, "has both wallet_key_file and wallet_signer; keep one")
        base = table.file.parent
        return WalletSettings(
            signer=table.required("wallet_signer", programs.argv(base, base)),
            address=table.required("wallet_address", evm_address, "say whose key the signer has"),
        )
    if "wallet_address" in table:
        raise table.error("wallet_address", "is only for wallet_signer; a key has its own address")
    if "wallet_key_file" not in table:
        return None
    path, text = read_secret(table, "wallet_key_file")
    try:
        key = values.parse_key(text.removeprefix("0x").removeprefix("0X"))  # Wallets add 0x.
    except ValueError as error:
        raise ConfigError(path, None, str(error)) from None
    if not 0 < int.from_bytes(key, "big") < CURVE_ORDER:
        raise ConfigError(path, None, "is not a secp256k1 private key")
    return WalletSettings(key=key, key_file=path)


def read_secret(table: Table, key: str) -> tuple[Path, str]:
    """Read the file that `key` names, or the systemd credential of that name, and give its path."""
    name = table.required(key, values.text(4096))
    if not name or not name.isprintable():
        raise table.error(key, "must be the name of a file")
    path = table.file.parent / name
    found = [source for source in (credential_for(path), path) if source and os.path.exists(source)]
    if not found:  # The value is not quoted: it may be the secret itself.
        raise table.error(key, "names no file, and no systemd credential that is loaded")
    text = read_text(found[0], MAX_KEY_FILE_BYTES).strip()
    if os.access(path, os.R_OK) and read_text(path, MAX_KEY_FILE_BYTES).strip() != text:
        raise ConfigError(path, None, f"differs from the credential {found[0]}; remove one")
    return found[0], text
