import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.keys import load_identity, read_key, write_key

# RFC 8032, section 7.1, test 1.
SEED = "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60"
PUBLIC = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a"


@pytest.mark.parametrize("text", [SEED, SEED.upper(), f"\ufeff{SEED}\r\n", f"\n \t{SEED} \n\n"])
def test_a_key_as_people_save_it(tmp_path, text):
    (tmp_path / "identity.key").write_bytes(text.encode())
    (tmp_path / "node.toml").write_text("broken [")
    assert load_identity(tmp_path).entity_id.hex() == PUBLIC


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "but has 0"),
        (SEED[:-1].encode(), "but has 63"),
        (f"0x{SEED}".encode(), "character 2 is not"),
        (f"{SEED}\n{SEED}".encode(), "character 65 is not"),
        (SEED.encode("utf-16"), "not UTF-8"),
        (SEED.encode() * 100, "larger than"),
    ],
)
def test_a_bad_key_is_never_quoted(tmp_path, content, cause):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as caught:
        read_key(tmp_path / "key")
    assert SEED[:8] not in caught.value.cause


def test_a_written_key_is_private_and_never_replaced(tmp_path):
    path = tmp_path / "key"
    write_key(path, bytes.fromhex(SEED))
    with pytest.raises(FileExistsError):
        write_key(path, bytes(32))
    assert read_key(path).hex() == SEED
    assert path.stat().st_mode & 0o777 == 0o600
