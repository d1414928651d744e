import importlib.util
import json
import re

import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.keys import write_key
from tallynode.config.load import load
from tallynode.node.provider.catalog import Catalog

HEAD = """[node]
listen = "127.0.0.1:7450"
[[services]]
id = "s"
revision = "r1"
price = "free"
reservation_retention_secs = 60
"""
FLOW = 'workflow = "W", task_queue = "q"'


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    write_key(tmp_path / "identity.key", b"\1" * 32)
    write_key(tmp_path / "mesh.psk", b"\2" * 32)
    (tmp_path / "a.key").write_bytes(b"\xef\xbb\xbfsesame\r\n\r\n")
    (tmp_path / "two.key").write_text("sesame\nsesame")
    (tmp_path / "empty.key").write_text("\n")

    def read(text):
        (tmp_path / "node.toml").write_text(HEAD + text)
        return load(tmp_path / "node.toml")

    return read


@pytest.mark.parametrize(
    "text, cause",
    [
        ('function = "agent.py"', "must be like"),
        ('function = "gone.py:run"', "is not a file"),
        ('function = "a:b"\npython = "./gone"', "does not exist"),
        ('function = "a:b"\nworker = ["cat"]', "keep exactly one"),
        ('command = ["cat"]\nprocesses = 2', "not with `command`"),
        ('worker = ["cat"]\nprocesses = 0', "from 1 to 256"),
        ('worker = ["cat"]\nsecrets = "a.key"', "must be a table of files"),
        ('worker = ["cat"]\nsecrets = { a = "gone.key" }', "no systemd credential has its name"),
        ('worker = ["cat"]\nsecrets = { a = "empty.key" }', "is empty"),
        ('a2a = "https://a.example"', "must be a table, such as { url"),
        ('a2a = { url = "a.example" }', "http or https URL"),
        ('a2a = { url = "http://a.example:x" }', "http or https URL"),
        ('a2a = { url = "https://me:sesame@a.example" }', "no user, password"),
        ('a2a = { url = "https://a.example", token = "sesame" }', "did you mean `token_file`"),
        ('a2a = { url = "http://a.example", token_file = "a.key" }', "travel in clear"),
        ('a2a = { url = "https://a.example", token_file = "two.key" }', "one line of ASCII"),
        ('a2a = { url = "https://a.example", token_header = "X" }', "token_file"),
        ('temporal = { workflow = "W" }', "task_queue"),
        (f'temporal = {{ {FLOW}, server = "https://t.example" }}', "must be host:port"),
        (f'temporal = {{ {FLOW}, cert_file = "a.key" }}', "needs both"),
        (
            f'temporal = {{ {FLOW}, server = "t.example:1", api_key_file = "a.key", tls = false }}',
            "travel in clear",
        ),
    ],
)
def test_a_bad_executor_is_refused_by_its_cause_and_no_secret_is_quoted(read, text, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as caught:
        read(text)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("extra", ["a2a", "temporal"])
def test_a_missing_extra_is_named(read, monkeypatch, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=re.escape(f"install --force '.[{extra}]'")):
        read(f"{extra} = {{}}")


def test_a_secret_is_read_at_each_reload_and_is_never_stored(read, tmp_path, monkeypatch):
    config = read(f'[services.temporal]\n{FLOW.replace(", ", chr(10))}\napi_key_file = "a.key"')
    catalog = Catalog(config)
    (program,) = catalog.programs
    assert program.secrets == (("api_key", "sesame"),)
    assert json.loads(program.argv[-1])["tls"] is True
    assert "sesame" not in repr((config, catalog.served, program))

    (tmp_path / "credentials").mkdir()
    (tmp_path / "credentials/a.key").write_text("from systemd")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path / "credentials"))
    catalog.replace(config)
    assert [program.secrets for program in catalog.programs] == [(("api_key", "from systemd"),)]
