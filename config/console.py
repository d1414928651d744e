"""Reads the console's address, from [console] or from the `console` key of [market]."""

import ipaddress

from tallynode.config import addresses
from tallynode.config.model import HostPort
from tallynode.config.table import Table


def read_console_address(root: Table) -> HostPort | None:
    market = root.table("market")
    if "console" not in root:
        return market.optional("console", _loopback)
    if "console" in market:
        raise market.error("console", "repeats [console]; a node has one console, so keep one")
    table = root.table("console")
    table.check_keys("[console]")
    return table.required("listen", _loopback, 'write an address such as "127.0.0.1:7452"')


def _loopback(value: object) -> HostPort:
    address = addresses.listen_address(value)
    try:
        if ipaddress.ip_address(address.host).is_loopback:
            return address
    except ValueError:
        if address.host == "localhost":
            return HostPort("127.0.0.1", address.port)
    raise ValueError(
        'must be on loopback, such as "127.0.0.1:7452": the console has no TLS. '
        "Reach it from elsewhere through an SSH tunnel"
    )
