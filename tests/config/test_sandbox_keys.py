"""The keys `writable`, `env` and `env_file`."""

import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.node.provider.catalog import Catalog
from tests.support.daemon import Daemon, service


@pytest.fixture
def program(tmp_path):
    node = Daemon(tmp_path / "node")
    (node.directory / "link").symlink_to("identity.key")

    def program(file=b"", **keys):
        (node.directory / "vars").write_bytes(file)
        node.services = [service("echo", **keys)]
        node.write_config()
        (only,) = Catalog(load(node.config)).programs
        return only

    return program


def test_an_env_file_is_read_as_people_write_it_and_env_overrides_it(program):
    lines = ["\ufeff# keys", "", "export A=1", 'B="two words" # why', "C='$A#x'", "D=", "E=file"]
    found = program("\r\n".join(lines).encode(), env_file="vars", env={"E": "config", "F": 4})
    expected = {"A": "1", "B": "two words", "C": "$A#x", "D": "", "E": "config", "F": "4"}
    assert dict(found.env) == expected
    assert "two words" not in repr(found)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"writable": ["absent"]}, "does not exist; create it"),
        ({"writable": ["."]}, "cannot include the node's directory"),
        ({"writable": ["journal.db"]}, "belongs to the node"),
        ({"writable": ["link"]}, "belongs to the node"),
        ({"writable": ["vars"] * 64}, "has more than 64 paths"),
        ({"env": ["A=hunter2"]}, "must be a table of variables"),
        ({"env": {"A": True}}, "must be a string"),
        ({"env": {"A-B": "hunter2"}}, "only letters, digits and _"),
        ({"env": {"A": "hunter2\0"}}, "no NUL"),
        ({"env": {"TALLYNODE_TASK_ID": "x"}}, "are the node's"),
        ({"env_file": "absent"}, "does not exist"),
        ({"env_file": "vars", "file": b"A=1\n\nhunter2\n"}, "line 3: must be NAME=value"),
        ({"env_file": "vars", "file": b'A="hunter2\n'}, "line 1: must be NAME=value"),
        ({"env_file": "vars", "file": "A=hunter2".encode("utf-16")}, "UTF-"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_quoted(program, keys, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        program(**keys)
    assert "hunter2" not in str(raised.value)
