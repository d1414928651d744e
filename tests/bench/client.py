"""Many requests at once over one HTTP/2 connection to the admin socket."""

import json
import socket

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from tallynode.client.address import socket_address

SILENCE_SECS = 120

# The driver shares the cores with what it measures, so it checks no headers.
_CONFIG = H2Configuration(
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


class Client:
    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(SILENCE_SECS)
        with socket_address(path) as address:
            self._socket.connect(address)
        self._h2 = H2Connection(_CONFIG)
        self._h2.initiate_connection()

    def close(self):
        self._socket.close()

    def post_many(self, path, fields, count, at_once):
        """Yields each reply to `count` equal requests, keeping `at_once` of them open."""
        h2, body, replies = self._h2, json.dumps(fields).encode(), {}
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
        while count or replies:
            while count and len(replies) < at_once and h2.outbound_flow_control_window >= len(body):
                stream = h2.get_next_available_stream_id()
                h2.send_headers(stream, list(headers.items()))
                h2.send_data(stream, body, end_stream=True)
                replies[stream] = b""
                count -= 1
            self._socket.sendall(h2.data_to_send())
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionError("the daemon closed the connection")
            for event in h2.receive_data(data):
                match event:
                    case events.DataReceived(stream_id=stream):
                        replies[stream] += event.data
                        h2.acknowledge_received_data(event.flow_controlled_length, stream)
                    case events.StreamEnded(stream_id=stream):
                        yield json.loads(replies.pop(stream))
                    case events.StreamReset() | events.ConnectionTerminated():
                        raise ConnectionError(f"the daemon sent {event}")
