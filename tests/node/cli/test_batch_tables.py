"""`buy --batch` with CSV, TSV and JSON Lines as people save them, and with --output."""

import csv
import json
import os
import subprocess

import pytest

from tallynode.client.failure import Failure
from tallynode.node.cli.commands.buy.batch_file import Lines
from tallynode.node.cli.commands.buy.batch_input import InputBuilder, InputOptions
from tallynode.node.cli.commands.buy.batch_output import safe_cell
from tallynode.node.cli.commands.buy.batch_table import table_rows
from tests.support.daemon import TALLYNODE, eventually, service

BATCH = ["buy", "seller", "echo", "--batch"]
PROMPTS = ["café, au lait", 'say "hi"; twice\nand again']
CLEAN = 'id,text\n1,"café, au lait"\n2,"say ""hi""; twice\nand again"\n'
SEMICOLONS = 'id;text\n1;café, au lait\n2;"say ""hi""; twice\nand again"\n'
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "max_words": {"type": "integer", "minimum": 1},
        "style": {"type": "string"},
        "doc": {"type": "string", "format": "attachment"},
    },
    "required": ["text"],
}


def prompts_of(tmp_path, data, columns=("text",), encoding=None, schema=None):
    (tmp_path / "a.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    builder = InputBuilder(InputOptions(columns), schema, is_json=False)
    prompts = []
    for row in table_rows(Lines(str(tmp_path / "a.csv"), encoding), builder.wanted_columns()):
        if row.fault or row.doubt:
            raise ValueError(f"line {row.number}: {row.fault or row.doubt}")
        built = builder.build(row.cells)
        prompts.append(built and built.prompt)
    return prompts


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("id;", "id\t").replace("1;", "1\t").replace("2;", "2\t"),
        "Reviews, May\n\n,\n" + CLEAN.replace("\n2,", "\n,\n\n2,") + ",\n",
        "Text,\n" + CLEAN,
        CLEAN.replace("id,text", " ID , Text ,,").replace('1,"', '1, "'),
        CLEAN.replace("\n2,", "\nid,text\n2,"),
        'text\ncafé, au lait\n"say ""hi""; twice\nand again"',
    ],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, data):
    assert prompts_of(tmp_path, data) == PROMPTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_never_guessed(tmp_path, encoding):
    with pytest.raises(Failure, match=f"(?s)is not UTF-8.*--encoding {encoding}"):
        prompts_of(tmp_path, CLEAN.encode(encoding))
    assert prompts_of(tmp_path, CLEAN.encode(encoding), encoding=encoding) == PROMPTS


@pytest.mark.parametrize(
    ("data", "columns", "words"),
    [
        ("id,text\n1,a, b\n", ["text"], "line 2: has 3 cells, and the header has 2"),
        ('id,text\n1,a\n2,"b\n3,c\n', ["text"], "line 3: the quotes do not match"),
        ("text,Text\na,b\n", ["text"], "two columns named 'text'"),
        ("Title\nid;body\n1;a\n", [], r"its columns: 'id', 'body'\); name the one to use"),
        ("id,body\n1,a\n", ["text"], "has no column 'text'"),
        ("Title\n\nbody\na\n", [], "may be a title"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(tmp_path, data, columns, words):
    with pytest.raises((Failure, ValueError), match=words):
        prompts_of(tmp_path, data, columns)


def test_columns_fill_the_fields_of_a_typed_service(tmp_path):
    def inputs(data, *columns):
        return [p and json.loads(p) for p in prompts_of(tmp_path, data, columns, schema=SCHEMA)]

    assert inputs("id,Text,Max words,style\n1,007,5.0,\n2,b,,dry\n3,,9,\n") == [
        {"text": "007", "max_words": 5},
        {"text": "b", "style": "dry"},
        None,
    ]
    wanted = [{"text": "a", "max_words": 2}]
    assert inputs("body,max_words\na,2\n", "body") == wanted
    assert inputs("body,n\na,2\n", "text=body", "max_words=n") == wanted
    assert inputs('prompt\n{"text": "a", "max_words": 2}\n') == wanted
    with pytest.raises(ValueError, match="'max_words' must be a whole number"):
        inputs("text,max_words\na,many\n")
    with pytest.raises(ValueError, match=r"has no column 'text'.*--column text=NAME"):
        inputs("body,max_words\na,2\n")


def test_no_cell_is_a_formula():
    for formula in ("=1+1", "+A1", "-2+cmd|x", "@SUM(A1)", "\t=1", " =1"):
        assert safe_cell(formula) == f"'{formula}"
    assert safe_cell("a;=1") == "a;'=1"
    for harmless in ("-5", "-1.5e3", "a=b", "1;-2;3", "a\n- b"):
        assert safe_cell(harmless) == harmless


def test_the_output_keeps_the_columns_and_a_failed_row_can_be_retried(daemons, tmp_path):
    flaky = 'text=$(cat); [ "$text" != flaky ] || [ -e marks/fixed ] || exit 1; printf %s "$text"'
    seller = daemons("seller", [service("echo", 25, command=["sh", "-c", flaky])]).start()
    buyer = daemons("buyer")
    buyer.peers = [seller.as_peer()]
    file, out, long = tmp_path / "a.csv", tmp_path / "out.csv", "x" * 1500
    file.write_text(f"name;state;text\n太郎;OH;=1+1\nb;;flaky\nc;;\nd;;{long}\n", encoding="utf-8")
    batch = [*BATCH, file, "--column", "text", "--output", out]

    refused = buyer.start().json(*batch, "--max-total", 74, exits=1)
    assert refused["code"] == "max_total" and "up to 75 musd" in refused["detail"]
    assert not out.exists() and buyer.json("spend") == {"items": [], "totals": []}
    assert buyer.json(*batch[:-1], file, exits=1)["code"] == "bad_output"

    done = buyer.cli(*batch, "--max-total", 75)
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.startswith(b"3 tasks to buy. The total is up to 75 musd on mock:net.\n")
    assert b"Paid 50 musd" in done.stderr and b"line 3, task" in done.stderr
    rows = read_csv(out)
    assert list(rows[0]) == ["name", "input_state", "text", "result", "state", "charged"]
    assert [list(row.values()) for row in rows] == [
        ["太郎", "OH", "'=1+1", "'=1+1", "completed", "25"],
        ["b", "", "flaky", "", "failed", "0"],
        ["c", "", "", "", "skipped", "0"],
        ["d", "", long, long, "completed", "25"],
    ]

    (seller.marks / "fixed").touch()
    assert b"3 came from an earlier run" in buyer.cli(*batch).stderr and read_csv(out) == rows
    for flags in (["--retry-failed"], ["--retry-failed"], []):
        assert buyer.cli(*batch, *flags).returncode == 0
        assert list(read_csv(out)[1].values())[-3:] == ["flaky", "completed", "25"]

    sums = {"purchases": 4, "paid": "100", "refunds": 1, "refunded": "25", "net": "75"}
    report = buyer.json("spend")
    assert report["totals"] == [{"network": "mock:net", "asset": "musd", **sums}]
    last = report["items"][-1]
    assert (last["peer"], last["peer_name"]) == (str(seller.node_id), "seller")
    sheet = list(csv.DictReader(buyer.cli("spend", "--csv").stdout.decode().splitlines()))
    assert (sheet[-1]["service"], sheet[-1]["net"]) == ("echo", last["net"])
    assert buyer.cli("spend").stdout.split()[-5:] == [b"4", b"100", b"1", b"25", b"75"]
    assert buyer.json("spend", "--until", "2001-01-01")["items"] == []


def test_typed_rows_with_files_and_other_keys(daemons, tmp_path):
    dump = 'cat; for file in $TALLYNODE_ATTACHMENTS; do cat "$file"; done'
    typed = service("typed", 5, command=["sh", "-c", dump], input_schema="input.json")
    seller, buyer = daemons("seller", [typed]), daemons("buyer")
    (seller.directory / "input.json").write_text(json.dumps(SCHEMA))
    buyer.peers = [seller.start().as_peer()]
    doc, file, out = tmp_path / "doc.bin", tmp_path / "a.jsonl", tmp_path / "out.jsonl"
    rows = [
        {"id": 7, "text": "a", "max_words": 3},
        {"id": 8, "text": "b", "max_words": 0},
        {"text": "c", "doc": str(doc), "tags": ["x"]},
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    buyer.start()
    for content in (b"\xff", b"\xfe"):  # A changed attachment makes a new task.
        doc.write_bytes(content)
        assert buyer.cli("buy", "seller", "typed", "--batch", file, "-o", out).returncode == 1
        first, invalid, binary = map(json.loads, out.read_text().splitlines())
        with open(binary["result"], "rb") as result:
            assert result.read() == b'{"doc": "doc.bin", "text": "c"}' + content
    assert json.loads(first.pop("result")) == {"text": "a", "max_words": 3}
    assert first == rows[0] | {"state": "completed", "charged": "5"}
    assert (invalid["state"], invalid["charged"]) == ("refused", "0")
    assert buyer.json("spend")["totals"][0]["net"] == "15"


def peak_memory(buyer, *arguments):
    """Run a command to its end, and return the most memory that it held, in KiB."""
    # A child's peak starts from that of its parent, so the parent must be a small process.
    measure = (
        "import os, sys; pid = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
        "_, status, usage = os.wait4(pid, 0); print(usage.ru_maxrss); sys.exit(status != 0)"
    )
    python = os.path.join(os.path.dirname(TALLYNODE), "python")
    command = [python, "-ISc", measure, TALLYNODE, "--config", buyer.config, *arguments]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_each_row_is_paid_once_whatever_is_killed(daemons, spawn, tmp_path, count):
    seller, buyer = daemons("seller", [service("echo", 25, max_in_flight=32)]), daemons("buyer")
    buyer.peers = [seller.start().as_peer()]
    file, out = tmp_path / "a.csv", tmp_path / "out.csv"

    def write(rows):
        lines = (f"{number},{'notes ' * 300},text {number}\n" for number in range(rows))
        file.write_text("id,notes,text\n" + "".join(lines))

    def begin(until):
        process = spawn(buyer, *batch)
        eventually(lambda: len(seller.runs()) >= until or process.poll() is not None, 600)
        return process

    batch = [*BATCH, file, "--column", "text", "--output", out, "--jobs", "8"]
    write(10)
    few = peak_memory(buyer.start(), *batch)
    write(count)
    begin(until=count // 5).kill()
    assert read_csv(out)[0]["result"] == "text 0"
    process = begin(until=2 * count // 5)
    buyer.kill()
    process.wait(60)
    buyer.start()
    process = begin(until=3 * count // 5)
    seller.kill()
    seller.start()
    process.wait(900)

    # A task that was running when its seller died never runs again, and its payment is returned.
    seller.json("task", "refund", "--unresolved")
    eventually(lambda: not buyer.json("order", "list", "--state", "interrupted"), 120)
    many = peak_memory(buyer, *batch, "--retry-failed")
    print(f"peak memory: {few} KiB for 10 rows, {many} KiB for {count}")
    assert many < few + 8192
    assert [(row["id"], row["result"], row["charged"]) for row in read_csv(out)] == [
        (str(number), f"text {number}", "25") for number in range(count)
    ]
    assert set(seller.runs().values()) == {1}
    assert buyer.json("spend")["totals"][0]["net"] == str(25 * count)
    eventually(lambda: seller.json("earnings")["totals"][0]["net"] == str(25 * count))
