"""`invite` and `join`."""

import json
import subprocess
import textwrap

import pytest
from attrs import evolve

from tallynode.config import invitation
from tallynode.config.keys import write_mesh_key
from tallynode.config.load import load
from tallynode.config.model import HostPort
from tallynode.config.roster_file import write_state
from tallynode.node.cli.commands.join.apply import apply_invitation
from tallynode.node.recovery import offline
from tallynode.node.support.errors import Refused
from tallynode.wire.identity import Identity
from tallynode.wire.members import state as rules
from tallynode.wire.members.roster import Member
from tests.support.daemon import PSK, TALLYNODE, eventually

BOB = invitation.Invitation(b"k" * 32, 2**64 - 1, b"n" * 32, HostPort("127.0.0.1", 9), "bob")
WORD = invitation.write(BOB)


def new_node(directory, listen="127.0.0.1:7450"):
    offline.init(directory, listen, None, None)
    return directory / "node.toml"


def files(directory):
    names = ("node.toml*", "mesh.psk*", ".*")
    return {path.name: path.read_bytes() for name in names for path in directory.glob(name)}


def test_init_join_and_the_printed_limits_are_all_that_a_buyer_needs(nodes, tmp_path):
    def cli(*arguments, stdin=None):
        command = [TALLYNODE, "--config", "buyer", *arguments]
        return subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True).stdout

    invited = nodes.seller.cli("invite")
    assert b"secret" in invited.stderr
    cli("init", "buyer", "--listen", "127.0.0.1:0")
    old_key = (tmp_path / "buyer/mesh.psk").read_bytes()
    report = cli("join", "-", stdin=invited.stdout).decode()
    assert (tmp_path / "buyer/mesh.psk.old").read_bytes() == old_key
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("buyer/mesh.psk*")} == {0o600}
    with (tmp_path / "buyer/node.toml").open("a") as config:
        config.writelines(line for line in report.splitlines(True) if line.startswith("  "))
    with subprocess.Popen([TALLYNODE, "--config", tmp_path / "buyer", "run"]) as daemon:
        try:
            eventually(lambda: cli("status"))
            assert cli("buy", "seller", "echo", "hello") == b"hello"
        finally:
            daemon.kill()


def test_a_running_node_joins_its_own_mesh_and_no_other(nodes, daemons):
    node = daemons("late").start()
    before = files(node.directory)
    assert node.json("join", WORD, exits=1)["code"] == "daemon_running"
    assert files(node.directory) == before

    word = nodes.seller.json("invite", "--name", "shop")["invitation"]
    assert nodes.seller.json("join", word, exits=1)["code"] == "own_invitation"
    joined = node.json("join", word)
    assert (joined["changed"], joined["reloaded"], joined["old_mesh_key"]) == (True, True, None)
    assert node.json("buy", "shop", "free", "hi")["state"] == "completed"

    node.stop()
    assert node.json("join", WORD, exits=1)["code"] == "other_mesh"
    node.write_config()
    assert "already traded" in node.json("join", WORD, exits=1)["detail"]
    assert load(node.config).psk == PSK


def test_a_pasted_invitation_is_not_shown(daemons, spawn, screen):
    node = daemons("node")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen.device)
    process = spawn(node, "join", "-", start_new_session=True, **streams)
    screen.wait_for("Paste")
    screen.type(WORD + "\n")
    screen.wait_for("describe bob")
    assert process.wait(60) == 0
    assert WORD[20:40] not in screen.text


def test_invite_needs_an_address_that_others_can_use(daemons):
    node = daemons("node")
    node.node = {"listen": "0.0.0.0:7450"}
    node.write_config()
    assert "--address HOST:7450" in node.json("invite", exits=1)["detail"]
    node.node["advertise"] = "Seller.example:1"
    node.write_config()
    for flags, address in [([], "seller.example:1"), (["--address", "[::1]:2"], "[::1]:2")]:
        invited = invitation.read(node.json("invite", *flags)["invitation"])
        assert (str(invited.address), invited.node_id, invited.secret) == (
            address,
            node.node_id,
            PSK,
        )


def test_a_bad_invitation_is_not_quoted(daemons):
    done = daemons("node").cli("join", WORD[:-3], "--json")
    assert json.loads(done.stdout)["code"] == "bad_invitation"
    assert WORD[20:40].encode() not in done.stdout + done.stderr


def test_the_first_format_stays_readable():
    word = (
        "tallynode1_nnvww23lnnvww23lnnvww23lnnvww23lnnvww23lnnvww23lnnv7777777777777nzxg4"
        "3tonzxg43tonzxg43tonzxg43tonzxg43tonzxg43tonzxdcmrxfyyc4mboge5dsadcn5rpzg77cq"
    )
    assert invitation.read(word) == BOB


def test_an_invitation_survives_mail_and_chat():
    wrapped = "\r\n  ".join(textwrap.wrap(WORD, 60))
    for text in (WORD.upper(), f"\ufeff{wrapped}\r\n", f"`{WORD}`", f"\u201c{WORD}\u201d."):
        assert invitation.read(text) == BOB


def test_every_typo_and_every_cut_is_noticed():
    for at in range(len(WORD)):
        for text in (WORD[:at], WORD[:at] + ("b" if WORD[at] == "a" else "a") + WORD[at + 1 :]):
            with pytest.raises(ValueError, match="invitation"):
                invitation.read(text)
    with pytest.raises(ValueError, match="newer"):
        invitation.read(WORD.replace("1_", "3_"))
    with pytest.raises(ValueError, match="bad address or name"):
        invitation.read(invitation.write(evolve(BOB, name='a"\n[node]')))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_config_keeps_every_byte_its_mode_and_its_link(tmp_path, end):
    config, real = new_node(tmp_path / "node"), tmp_path / "real.toml"
    old = f'\ufeff# café "127.0.0.1:9"{end}[node]{end}listen = "127.0.0.1:7450" # mine'.encode()
    real.write_bytes(old)
    real.chmod(0o640)
    config.unlink()
    config.symlink_to(real)
    assert apply_invitation(config, BOB, None).changed
    new = real.read_bytes()
    assert new.startswith(old + end.encode())
    assert new.count(b"\n") == new.count(end.encode())
    assert (config.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)

    before = files(config.parent)
    assert not apply_invitation(config, BOB, None).changed
    assert files(config.parent) == before
    apply_invitation(config, evolve(BOB, address=HostPort("127.0.0.1", 10)), None)
    assert real.read_bytes() == new.replace(b'= "127.0.0.1:9"', b'= "127.0.0.1:10"')


def test_a_clash_changes_nothing(tmp_path):
    config = new_node(tmp_path)
    apply_invitation(config, BOB, None)
    before = files(tmp_path)
    for other, code in [
        (evolve(BOB, node_id=7), "name_taken"),
        (evolve(BOB, noise_public_key=b"x" * 32), "peer_differs"),
        (evolve(BOB, node_id=7, name="eve", secret=b"x" * 32), "other_mesh"),
    ]:
        with pytest.raises(Refused) as refused:
            apply_invitation(config, other, None)
        assert (refused.value.code, files(tmp_path)) == (code, before)
    assert apply_invitation(config, evolve(BOB, node_id=7), "rob").name == "rob"


def test_a_mesh_key_that_is_a_credential_stays(tmp_path, monkeypatch):
    config = new_node(tmp_path)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    with pytest.raises(Refused, match="credential"):
        apply_invitation(config, BOB, None)


def test_an_earlier_old_key_is_kept_too(tmp_path):
    config = new_node(tmp_path)
    (tmp_path / "mesh.psk.old").write_text("older")
    assert apply_invitation(config, BOB, None).old_mesh_key.name == "mesh.psk.old1"
    assert (tmp_path / "mesh.psk.old").read_text() == "older"


@pytest.mark.parametrize(
    ("listen", "peer", "then"),
    [
        ("127.0.0.1:7450", HostPort("127.0.0.1", 7450), "127.0.0.1:0"),
        ("127.0.0.1:7450", HostPort("seller.example", 1), "0.0.0.0:0"),
        ("127.0.0.1:7450", HostPort("2001:db8::1", 1), "[::]:0"),
        ("127.0.0.1:7450", HostPort("localhost", 1), "127.0.0.1:7450"),
        ("127.0.0.1:7451", HostPort("seller.example", 1), "127.0.0.1:7451"),
    ],
)
def test_only_a_default_listen_that_cannot_work_is_changed(tmp_path, listen, peer, then):
    joined = apply_invitation(new_node(tmp_path, listen), evolve(BOB, address=peer), None)
    assert str(joined.config.listen) == then


def test_a_new_key_from_a_removed_peer_is_no_rotation(tmp_path):
    config, owner = new_node(tmp_path), Identity.from_seed(b"o" * 32)
    apply_invitation(config, BOB, None)
    state = rules.new_mesh(owner, b"s" * 32, 0)
    state = rules.publish(state, owner, state.roster.rotated(b"t" * 32, [Member(BOB.node_id)]), 0)
    write_state(tmp_path, state)
    write_mesh_key(tmp_path, state.key)
    with pytest.raises(Refused, match="another mesh"):
        apply_invitation(config, evolve(BOB, secret=b"x" * 32), None)
    assert load(config).psk == state.key


def test_a_new_key_from_a_known_peer_is_a_rotation(tmp_path):
    config = new_node(tmp_path)
    apply_invitation(config, BOB, None)
    joined = apply_invitation(config, evolve(BOB, secret=b"x" * 32), None)
    assert (joined.config.psk, joined.old_mesh_key.read_text()) == (b"x" * 32, "6b" * 32 + "\n")
    stranger = evolve(BOB, node_id=7, name="eve", secret=b"y" * 32)
    with pytest.raises(Refused, match="--replace-key"):
        apply_invitation(config, stranger, None)
    assert apply_invitation(config, stranger, None, replace_key=True).config.psk == b"y" * 32
