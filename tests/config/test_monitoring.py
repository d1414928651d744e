import grp

import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.config.model import HostPort
from tallynode.node.recovery import offline


@pytest.fixture
def loaded(tmp_path):
    offline.init(tmp_path, "127.0.0.1:0", None, None)

    def read(text):
        (tmp_path / "node.toml").write_text(f'[node]\nlisten = "127.0.0.1:0"\n{text}\n')
        return load(tmp_path / "node.toml")

    return read


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("", "log_level", "info"),
        ("", "read_group", None),
        ("", "metrics_listen", None),
        ('log_level = " Warning"', "log_level", "warning"),
        (f'[admin]\nread_group = "{grp.getgrgid(0).gr_name}"', "read_group", 0),
        ('[admin]\nread_group = "54321"', "read_group", 54321),
        ("[admin]\nread_group = 54321", "read_group", 54321),
        ('[metrics]\nlisten = "[::1]:9750"', "metrics_listen", HostPort("::1", 9750)),
    ],
)
def test_a_setting_is_read(loaded, text, field, value):
    assert getattr(loaded(text), field) == value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('log_level = "warn"', "node.log_level: must be one of debug, info, warning, error"),
        ('read_group = "a"', "it belongs in [admin]"),
        ('[admin]\nread-group = "a"', "did you mean `read_group`?"),
        ('[admin]\nread_group = "no-such"', "this host has no group named 'no-such'"),
        ("[admin]\nread_group = -1", "from 0 to 4294967294"),
        ("[admin]\nread_group = true", "must be a string"),
        ("[metrics]", "metrics.listen: is missing"),
        ('[metrics]\nlisten = ":9750"', "must be host:port"),
        ("[metric]", "did you mean `metrics`?"),
    ],
)
def test_a_mistake_is_named(loaded, text, words):
    with pytest.raises(ConfigError) as caught:
        loaded(text)
    assert words in str(caught.value)
