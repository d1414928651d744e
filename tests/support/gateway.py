"""A real `tallynode gateway`, and a plain JSON-RPC client of it."""

import json
import re
import subprocess

import httpx

from tallynode.node.gateway.retries import key_of
from tallynode.node.gateway.token import BearerToken
from tests.support.daemon import TALLYNODE, eventually


def message(message_id, text="hi", skill=None, **fields):
    if skill is not None:
        fields["metadata"] = {"skill": skill}
    return {"messageId": message_id, "role": "ROLE_USER", "parts": [{"text": text}], **fields}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def status_text(task):
    return task["status"]["message"]["parts"][0]["text"]


def parts(task):
    return [part for artifact in task["artifacts"] for part in artifact["parts"]]


class Gateway:
    def __init__(self, daemon, *arguments, log="gateway.log", program=TALLYNODE):
        self._command = [program, "--config", daemon.config, "gateway", *arguments]
        self._log = daemon.directory / log

    def start(self, **options):
        with self._log.open("wb") as log:
            command = [*self._command, "--listen", "127.0.0.1:0"]
            self.process = subprocess.Popen(command, stderr=log, **options)

        def announced():
            assert self.process.poll() is None, self.log()
            return re.search(r'gateway is at (\S+); its token is in ([^"]+)"', self.log())

        try:
            self.url, self.token_file = eventually(announced, 60).groups()
        except AssertionError:
            self.process.kill()
            raise
        with open(self.token_file) as file:
            self.token = file.read().strip()
        self.headers = {"Authorization": f"Bearer {self.token}", "A2A-Version": "1.0"}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=90, trust_env=False, verify=False
        )
        return self

    def close(self):
        self.process.kill()
        self.process.wait(30)
        self.http.close()
        assert "Traceback" not in self.log() and self.token not in self.log(), self.log()

    def task_id(self, message_id):
        """Return the id of the task that a first message with this id gets."""
        return key_of(BearerToken(self.token).fingerprint, message_id)

    def log(self):
        return self._log.read_text()

    def post(self, method, path="/", **params):
        return self.http.post(path, json=_call(method, params))

    def call(self, method, **params):
        reply = self.post(method, **params).json()
        assert "result" in reply, reply
        return reply["result"]

    def refusal(self, method, **params):
        return self.post(method, **params).json()["error"]["code"]

    def send(self, *arguments, wait=True, **fields):
        sent, how = message(*arguments, **fields), {"returnImmediately": not wait}
        return self.call("SendMessage", message=sent, configuration=how)["task"]

    def until(self, task, wanted):
        def reached():
            return state(now := self.call("GetTask", id=task["id"])) == wanted and now

        return eventually(reached, 60)

    def events(self, method, **params):
        with self.http.stream("POST", "/", json=_call(method, params)) as response:
            assert response.headers["content-type"] == "text/event-stream", response.read()
            for line in response.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))["result"]


def _call(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
