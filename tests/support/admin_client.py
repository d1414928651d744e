"""A client for tests that spell out paths and fields, as a script that follows the manual does."""

from typing import Any

from tallynode.client.connection import AdminClient
from tallynode.wire.admin.endpoint import Endpoint


class UntypedClient(AdminClient):
    def get(self, path, **query):
        return self.call(Endpoint("GET", path, dict, Any, ""), query)

    def post(self, path, **fields):
        return self.wait(self.begin_post(path, **fields))

    def begin_post(self, path, **fields):
        return self.begin(Endpoint("POST", path, dict, Any, ""), fields)
