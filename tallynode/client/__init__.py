"""Buys work through a running node. The command line and the front ends use this package too.

    with Client("path/to/node") as client:
        print(client.buy("seller", "summarize", "some text").result)

`asynchronous.py` has the client's logic, and `blocking.py` runs that logic without an event loop.
`pool.py` manages the connections, and `connection.py` speaks HTTP/2 on one of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tallynode.client.failure import Failure

if TYPE_CHECKING:
    from tallynode.client.asynchronous import AsyncClient, AsyncTask
    from tallynode.client.blocking import Client, Task
    from tallynode.client.records import Event, Order, TaskFailed

__all__ = ["AsyncClient", "AsyncTask", "Client", "Event", "Failure", "Order", "Task", "TaskFailed"]

if not TYPE_CHECKING:
    _MODULES = {
        **dict.fromkeys(("AsyncClient", "AsyncTask"), "asynchronous"),
        **dict.fromkeys(("Client", "Task"), "blocking"),
        **dict.fromkeys(("Event", "Order", "TaskFailed"), "records"),
    }

    def __getattr__(name: str) -> object:
        """Import a class when it is first used, because every command imports this package."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
