"""A real daemon's admin socket, as curl sees it."""

import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.daemon import eventually
from tests.support.external import program


def command(*arguments):
    return [program("curl"), "-sS", "--noproxy", "*", *arguments]


def run(command, body=None, **process):
    report = ["-w", "\n%{http_code} %{content_type}", *(["--data-binary", "@-"] if body else [])]
    done = subprocess.run(
        [*command, *report], input=body, capture_output=True, timeout=60, **process
    )
    body, _, last = done.stdout.rpartition(b"\n")
    status, _, kind = last.decode().partition(" ")
    value = json.loads(body) if kind.endswith(("/json", "+json")) else None
    return SimpleNamespace(status=int(status), kind=kind, body=body, json=value)


class Api:
    """`process` may hold `user`, `group` and `extra_groups`."""

    def __init__(self, daemon, **process):
        self._process = {"cwd": daemon.directory, **process}
        self._curl = command("--unix-socket", "admin.sock", "--http2-prior-knowledge")

    def call(self, method, target, body=None, *options):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        request = [*self._curl, *options, "-X", method, f"http://localhost{target}"]
        return run(request, body, **self._process)

    def get(self, target):
        reply = self.call("GET", target)
        assert reply.status == 200, reply
        return reply.body.decode() if reply.json is None else reply.json

    def post(self, target, **fields):
        reply = self.call("POST", target, fields)
        assert reply.status == 200, reply
        return reply.json

    def buy(self, service, prompt, task_id, **more):
        return self.post(
            "/v1/buy", peer="seller", service=service, prompt=prompt, task_id=task_id, **more
        )

    @contextmanager
    def events(self, query=""):
        """Gives a function that returns the whole lines so far, once the first has come."""
        request = [*self._curl, "--no-buffer", f"http://localhost/v1/events{query}"]
        with (
            tempfile.NamedTemporaryFile() as file,
            subprocess.Popen(request, stdout=file, **self._process) as curl,
        ):

            def lines():
                return [json.loads(line) for line in Path(file.name).read_bytes().split(b"\n")[:-1]]

            try:
                eventually(lines)
                yield lines
            finally:
                curl.kill()

    def metrics(self):
        """Each sample by its name and labels, without the prefix."""
        found = re.findall(r"(?m)^tallynode_(.+) (\S+)$", self.get("/metrics"))
        assert len(dict(found)) == len(found)
        return {name: float(value) for name, value in found}


def with_tables(daemon, text):
    """Have `text` appended to the daemon's config."""

    def write_config():
        type(daemon).write_config(daemon)
        with daemon.config.open("a") as file:
            file.write(f"\n{text}\n")

    daemon.write_config = write_config
    return daemon


def linked(seller, buyer):
    buyer.peers = [seller.as_peer()]
    apis = Api(seller.start()), Api(buyer.start())
    eventually(lambda: apis[1].call("GET", "/v1/describe?peer=seller").status == 200)
    return apis
