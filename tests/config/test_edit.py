"""Editing node.toml changes only the bytes that the edit concerns."""

import pytest

from tallynode.config.edit import ConfigEditor
from tallynode.config.errors import ConfigError

# The two peers are apart, as they are after `join`, an edit by hand, and another `join`.
TEXT = '''\
[node]
listen = "127.0.0.1:7450"  # mine

[[peers]]
name = "ann"
address = "h:1"

# What this node sells, with no word of "h:1".
[[services]]
description = """
[[peers]]
"""

# Bob runs on the same host.
[[peers]]
name = "bob"
address   =   "h:1" # old
'''
NEW_PEER = '\n[[peers]]\nname = "zoë"\nsealed = true\n'


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_other_byte_is_kept(tmp_path, prefix, line_end):
    def saved(text):
        return (prefix + text.replace("\n", line_end)).encode()

    path = tmp_path / "node.toml"
    path.write_bytes(saved(TEXT))
    editor = ConfigEditor(path)
    editor.set_listen("0.0.0.0:0")
    editor.set_peer_address("bob", "h:2")
    editor.append_peer({"name": "zoë", "sealed": True})
    editor.save()
    expected = TEXT.replace("127.0.0.1:7450", "0.0.0.0:0").replace('"h:1" # old', '"h:2" # old')
    assert path.read_bytes() == saved(expected + NEW_PEER)


def test_peers_in_an_inline_list_can_be_changed_but_not_added_to(tmp_path):
    path = tmp_path / "node.toml"
    path.write_text('peers = [{ name = "bob", address = "h:1" }]\n')
    editor = ConfigEditor(path)
    editor.set_peer_address("bob", "h:2")
    with pytest.raises(ConfigError, match="written as a list"):
        editor.append_peer({"name": "eve"})
    editor.save()
    assert path.read_text() == 'peers = [{ name = "bob", address = "h:2" }]\n'


def test_an_edit_that_would_also_change_other_text_is_refused(tmp_path):
    path = tmp_path / "node.toml"
    entry = '[[peers]]\nname = "bob"\naddress = "h:1"\n'
    path.write_text(text := f'{entry}[[services]]\ndescription = """\n{entry}[[x]]\n"""\n')
    editor = ConfigEditor(path)
    with pytest.raises(ConfigError, match="by hand"):
        editor.set_peer_address("bob", "h:2")
    editor.save()
    assert path.read_text() == text
