import re
from contextlib import suppress
from pathlib import Path
from typing import get_type_hints

import pytest
from attrs import fields
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tallynode.config.errors import ConfigError
from tallynode.config.keys import load_identity, write_key
from tallynode.config.load import MAX_CONFIG_BYTES, load
from tallynode.config.model import HostPort, Peer, Price, Service, SpendLimit
from tallynode.config.table import KEYS
from tallynode.config.template import template

NOISE_KEY = "ab" * 32
PRICE = '{ network = "mock:net", asset = "musd", amount = "2500" }'
NODE = '[node]\nlisten = "127.0.0.1:7450"\n'
PAYMENTS = '[payments]\nsettlement = "mock"\n'
PEER = f"""[[peers]]
name = "bob"
node_id = "18446744073709551615"
address = "[::1]:7451"
noise_public_key = "{NOISE_KEY}"
"""
SPEND = """[[spend]]
network = "mock:net"
asset = "musd"
max_per_task = "5000"
max_per_day = 1000000
"""
SERVICE = f"""[[services]]
id = "summarize"
revision = "r1"
price = {PRICE}
command = ["./run.sh", "-x"]
reservation_retention_secs = 604800
"""
FREE = SERVICE.replace(PRICE, '"free"')
FULL = NODE + PEER + PAYMENTS + SPEND + SERVICE


def script(path, content=b"#!/bin/sh\ncat\n", mode=0o755):
    path.write_bytes(content)
    path.chmod(mode)


@pytest.fixture
def read(tmp_path):
    write_key(tmp_path / "identity.key", b"\1" * 32)
    write_key(tmp_path / "mesh.psk", b"\2" * 32)
    script(tmp_path / "run.sh")

    def read(text):
        (tmp_path / "node.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "node.toml")

    return read


@pytest.fixture
def refusal(read):
    def refusal(text):
        with pytest.raises(ConfigError) as caught:
            read(text)
        return str(caught.value)

    return refusal


def test_a_full_config(read, tmp_path):
    config = read(FULL)
    assert config.listen == HostPort("127.0.0.1", 7450)
    assert config.psk == b"\2" * 32
    assert config.settlement == "mock"
    assert config.peers == (Peer("bob", 2**64 - 1, HostPort("::1", 7451), b"\xab" * 32),)
    assert config.spend == (SpendLimit("mock:net", "musd", 5000, 1000000),)
    assert config.services == (
        Service(
            id="summarize",
            revision="r1",
            price=Price("mock:net", "musd", 2500),
            executor="command",
            argv=("./run.sh", "-x"),
            directory=tmp_path,
            reservation_retention_secs=604800,
            max_slots_per_peer=63,
        ),
    )


@pytest.mark.parametrize(
    ("keys", "slots"),
    [
        ("max_in_flight = 1", 1),
        ("max_in_flight = 8", 7),
        ("max_in_flight = 8\nmax_reservations_per_peer = 8", 8),
        ("max_in_flight = 8\nmax_slots_per_peer = 2", 2),
    ],
)
def test_one_peer_cannot_hold_every_slot_by_default(read, keys, slots):
    assert read(f"{NODE}{FREE}{keys}\n").services[0].max_slots_per_peer == slots


def test_an_error_gives_file_key_and_cause(refusal, tmp_path):
    assert refusal(FULL.replace('"2500"', '"0"')) == (
        f"{tmp_path}/node.toml: services[0].price.amount (service 'summarize'): "
        'must be above 0; to charge nothing, write price = "free"'
    )


def test_every_field_of_a_service_can_be_set(read):
    types = get_type_hints(Service)
    wanted = {
        field.name: "true" if types[field.name] is bool else str(number)
        for number, field in enumerate(fields(Service))
        if types[field.name] in (int, bool) and field.name != "reservation_retention_secs"
    }
    assert {"default", "timeout_secs"} < wanted.keys()
    text = NODE + FREE + "".join(f"{key} = {value}\n" for key, value in wanted.items())
    (service,) = read(text).services
    assert {key: str(getattr(service, key)).lower() for key in wanted} == wanted


@pytest.mark.parametrize(("in_flight", "per_peer"), [(0, 16), (8, 16), (1000, 500)])
def test_reservations_per_peer_follow_capacity(read, in_flight, per_peer):
    (service,) = read(f"{FULL}max_in_flight = {in_flight}").services
    assert (service.max_in_flight, service.max_reservations_per_peer) == (in_flight, per_peer)


def test_the_prompt_ceiling_counts_bytes(read, refusal):
    text = FULL.replace("summarize", "é" * 32)
    assert read(f"{text}max_prompt_bytes = 1112").services[0].max_prompt_bytes == 1112
    assert "at most 1112: Net sends" in refusal(f"{text}max_prompt_bytes = 1113")


@pytest.mark.parametrize(
    ("written", "amount"), [("7", 7), ('" 007 "', 7), (f'"{2**128 - 1}"', 2**128 - 1)]
)
def test_amounts(read, written, amount):
    assert read(FULL.replace('"2500"', written)).services[0].price.amount == amount


@pytest.mark.parametrize(
    "written", ["25.0", '"25.00"', '"2,500"', '"2_500"', '"+5"', "-5", '"1e3"', '""', "true", '"٣"']
)
def test_amounts_that_could_be_misread(refusal, written):
    assert "no point, sign or separator" in refusal(FULL.replace('"2500"', written))


@pytest.mark.parametrize(
    ("written", "host", "port"),
    [
        ("0.0.0.0:0", "0.0.0.0", 0),
        ("[0::1]:1", "::1", 1),
        (" Seller.Example:65535 ", "seller.example", 65535),
        ("bücher.example:1", "xn--bcher-kva.example", 1),
    ],
)
def test_addresses(read, written, host, port):
    assert read(template(written)).listen == HostPort(host, port)


@pytest.mark.parametrize(
    "written",
    ["7450", ":7450", "h", "::1:7450", "[x]:1", "h:65536", "127.1:1", "a b:1", "udp://h:1", 'a":1'],
)
def test_bad_addresses(refusal, written):
    assert ": node.listen: " in refusal(template(written))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (NODE, "", "node.listen: is missing"),
        ("[node]\n", "", "listen: unknown key; it belongs in [node]"),
        ("[node]", "[[node]]", "single brackets"),
        ("[[services]]", "[services]", "double brackets"),
        ("[[services]]", "[[service]]", "did you mean `services`?"),
        ("listen", "LISTEN", "did you mean `listen`?"),
        ("amount", "amuont", "price.amuont (service 'summarize'): unknown key; did you mean"),
        ("listen", '"\\u001b[2J"', r"node.'\x1b[2J': unknown key; the keys here are listen"),
        ('"mock"', '"x402"\nfacilitator_url = "x"', "facilitator_url: must be a URL"),
        ('"mock"', '"mock"\nwallet_key_file = "x"', "wallet_key_file: is only for"),
        ('"mock"', '"real"', 'must be "mock"'),
        ('settlement = "mock"', "", "payments.settlement: is missing"),
        (PAYMENTS, "", "spend[0]: needs a [payments]"),
        (PAYMENTS + SPEND, "", "price (service 'summarize'): needs a [payments]"),
        (f"price = {PRICE}", "", "price (service 'summarize'): is missing"),
        (PRICE, "2500", 'must be "free" or {'),
        ('"2500"', f'"{2**128}"', "at most 2^128 - 1"),
        ('"2500"', '"1' + "0" * 5000 + '"', "at most 2^128 - 1"),
        ('"2500"', "0x" + "f" * 5000, "at most 2^128 - 1"),
        ('"2500"', "9" * 5000, "thousands of digits"),
        ('"2500"', '"1", pay_to = ""', "price.pay_to"),
        ('"musd",', '"MUSD",', "letter case counts"),
        ('"mock:net"\n', '"eip155:1"\n', "spend[0].network: mock settlement has only"),
        ("max_per_day = 1000000", "", "needs both"),
        ("reservation_retention_secs = 604800", "", "it has no default"),
        ("604800", "0", "seconds from 1 to 3155760000"),
        ("604800", '"7d"', "whole number of seconds"),
        ("604800", "true", "whole number of seconds"),
        ('command = ["./run.sh", "-x"]', "", "needs an executor"),
        ('["./run.sh", "-x"]', '"./run.sh -x"', 'write ["./run.sh", "-x"]'),
        ('["./run.sh", "-x"]', '"a | b"', 'write ["sh", "-c", "a | b"]'),
        ('["./run.sh", "-x"]', "[]", "must list a program"),
        ('["./run.sh", "-x"]', '["./run.sh -x"]', "an item of its own"),
        ('"-x"', "3", "one is 3"),
        ('"-x"', '"\\u0000"', "NUL"),
        ("./run.sh", "run.sh", "write './run.sh'"),
        ("./run.sh", "./", "is not a file"),
        ("./run.sh", "./" + "x" * 5000, "does not exist"),
        ("./run.sh", "./mesh.psk", "not executable"),
        ("summarize", "two words", "no blank space"),
        ("summarize", "é" * 33, "66 bytes"),
        ('"r1"', '""', "must not be empty"),
        ('"r1"', '"r\\n1"', "control characters"),
        ('"r1"', "1.10", "string in quotes"),
        ('"r1"', "r1", "go in quotes"),
        ('"r1"', "\u201cr1\u201d", "curly quotes"),
        ("revision =", "revision\u00a0=", "U+00A0"),
        ('"bob"', '"123"', "all digits"),
        ('"bob"', '"any"', "reserved"),
        ("615", "616", "peers[0].node_id (peer 'bob'): must be at most 2^64 - 1"),
        ("[::1]:7451", "h:0", "port 0"),
        ("[::1]:7451", "0.0.0.0:1", "only for `listen`"),
        (NOISE_KEY, "abc", "but has 3"),
        (f'noise_public_key = "{NOISE_KEY}"', "", "a peer with an address needs it"),
        (NODE, NODE + 'on_unresolved = ["./gone"]\n', "node.on_unresolved: "),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_line(refusal, old, new, expected):
    assert old in FULL
    assert expected in refusal(FULL.replace(old, new))


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ('[market]\nconsole = "0.0.0.0:1"', "must be on loopback"),
        ('[[market.agents]]\nprofile = "a/b"\nservice = "x"', "must have 1 to 64 letters"),
        ('[[market.agents]]\nprofile = "a"\nservice = "x"', "no [[services]] entry"),
        ("[[assets]]", "assets: is only for"),
        ("```", "code fence"),
        (PAYMENTS, "only once"),
        (SPEND, "spend[1]: is a second entry"),
        (SERVICE, "services[0] has the same id and revision"),
        (PEER.replace("615", "614"), "peers[0] has the same name"),
        (PEER.replace("bob", "eve"), "peers[0] has the same node id"),
        ('worker = ["cat"]', "keep exactly one"),
        ('preflight = ["./gone"]', "does not exist"),
        ('directory = "gone"', "is not a directory"),
        ("default = true", "only a free service"),
        ('default = "true"', "without quotes"),
        ("max_tags = -1", "from 0 to"),
        ("max_output_bytes = 1073741825", "to 1073741824"),
        (f'description = "{"x" * 2049}"', "the limit is 2,048"),
        ("x = " + "[" * 5000, "nested too deeply"),
        ("x" + ".x" * 500_000 + " = 1", "nested too deeply"),
        ("#" * MAX_CONFIG_BYTES, "larger than the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_addition(refusal, added, expected):
    assert expected in refusal(FULL + added)


def test_one_service_id_is_the_default(read, refusal):
    first = FREE + "default = true\n"
    services = read(NODE + first + first.replace("r1", "r2")).services
    assert [(s.revision, s.default) for s in services] == [("r1", True), ("r2", True)]
    assert "the default already" in refusal(NODE + first + first.replace("summarize", "other"))


def test_peers(read, refusal, tmp_path):
    assert read(FULL.replace('address = "[::1]:7451"', "")).peers[0].address is None
    own = str(load_identity(tmp_path).node_id)
    assert "this node's own id" in refusal(FULL.replace(str(2**64 - 1), own))


def test_paths_start_at_the_config(read, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    read(FULL + 'directory = "work"\npreflight = ["cat", "./x"]')
    monkeypatch.chdir(tmp_path.parent)
    (service,) = load(Path(tmp_path.name, "node.toml")).services
    assert service.directory == tmp_path / "work"
    assert service.argv == (str(tmp_path / "run.sh"), "-x")
    assert service.preflight == ("cat", "./x")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"#!/bin/sh\r\ncat\r\n", "Windows line ends"),
        (b"\xef\xbb\xbf#!/bin/sh\ncat\n", "byte order mark"),
        ("#!/bin/sh\ncat\n".encode("utf-16"), "byte order mark"),
        (b"cat\n", "must begin with a line such as #!/bin/sh"),
        (b"#!/no/such/python -u\n", "interpreter '/no/such/python'"),
    ],
)
def test_a_script_that_linux_would_not_start(refusal, tmp_path, content, expected):
    script(tmp_path / "run.sh", content)
    assert expected in refusal(FULL)


def test_files_as_editors_save_them(read, refusal):
    clean = read(FULL).services
    for text in ("\ufeff" + FULL, FULL.replace("\n", " \r\n\r\n"), FULL.replace("\n", "\r")):
        assert read(text).services == clean
    assert read(FULL.replace('"mock"', '"Mock"').replace(PRICE, '"FREE"')).services[0].price is None
    assert "line 1 is not UTF-8" in refusal(FULL.encode("utf-16"))
    assert "line 3 is not UTF-8" in refusal((NODE + "# café").encode("cp1252"))


def test_a_config_that_is_no_file(tmp_path):
    with pytest.raises(ConfigError, match="does not exist"):
        load(tmp_path / "node.toml")
    with pytest.raises(ConfigError, match="not a regular file"):
        load(tmp_path)


def test_the_template_takes_appended_tables(read):
    assert read(template("127.0.0.1:0")).services == ()
    assert len(read(template("127.0.0.1:0") + PAYMENTS + SERVICE).services) == 1


def test_the_examples_in_the_template_are_valid(read, tmp_path):
    script(tmp_path / "alert.sh")
    script(tmp_path / "summarize.sh")
    text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", template("127.0.0.1:0"))
    config = read(text.replace("<64 hex digits>", NOISE_KEY))
    assert config.on_unresolved == ("./alert.sh",)
    assert (len(config.peers), len(config.spend), len(config.services)) == (1, 1, 1)


def test_the_reference_names_every_key():
    page = (Path(__file__).parents[2] / "docs/reference/config.md").read_text()
    keys = {key for table, keys in KEYS.items() if table for key in keys}
    assert {key for key in keys if f"`{key}`" not in page} == set()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.sampled_from(sorted({key for keys in KEYS.values() for key in keys})),
    st.sampled_from(["1", "-1", "nan", "true", "[]", "[[]]", "{}", "[{}]", '""', "2020-01-01"]),
    st.integers(0, FULL.count("\n")),
)
def test_any_value_anywhere_loads_or_is_a_config_error(read, key, value, position):
    lines = [line for line in FULL.splitlines() if not line.startswith(f"{key} =")]
    lines.insert(position, f"{key} = {value}")
    with suppress(ConfigError):
        assert read("\n".join(lines)).listen.port == 7450
