"""The log's lines and their ration."""

import io
import json
import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallynode.node.support import logs
from tallynode.node.support.log_writer import BackgroundWriter

PAIR = r'(\w+)=("(?:[^"\\]|\\.)*"|[^ "]+)'


def parsed(line):
    assert re.fullmatch(f"{PAIR}( {PAIR})*", line)
    return {k: json.loads(v) if v[0] == '"' else v for k, v in re.findall(PAIR, line)}


def new_log():
    logged = SimpleNamespace(now=0.0, stream=io.StringIO(), log=logging.Logger("test"))
    logged.handler = logs.RateLimitedHandler(logged.stream, lambda: logged.now)
    logged.handler.setFormatter(logs.LogfmtFormatter(journald=False))
    logged.log.addHandler(logged.handler)
    logged.lines = lambda: [parsed(line) for line in logged.stream.getvalue().splitlines()]
    return logged


@given(st.text() | st.sampled_from(['a" level=error', "\n<0>x", "\x1b[2J\u202e\x7f", "\udc80"]))
def test_any_text_stays_one_value_on_one_line(text):
    logged = new_log()
    logged.log.warning("%s", text, extra=logs.fields(task_id=text, absent=None))
    [line] = logged.lines()
    assert logged.stream.getvalue()[:-1].isprintable()
    assert line == {"time": line["time"], "level": "warning", "msg": text, "task_id": text}


def test_a_long_traceback_is_one_line_that_keeps_its_end():
    logged = new_log()
    try:
        raise ValueError("x" * 100_000 + " the cause")
    except ValueError:
        logged.log.exception("it failed")
    [line] = logged.lines()
    assert re.fullmatch("(?s)Traceback.{3000,4000} the cause", line["exception"])


@pytest.mark.parametrize("then", ["another line", "a quiet time", "the exit"])
def test_a_flood_is_counted_and_hides_no_other_message(then):
    logged = new_log()
    for number in range(250):
        logged.log.error("flood %d", number)
    logged.log.info("other")
    logged.handler.report_dropped()
    assert [line["msg"] for line in logged.lines()] == [
        *(f"flood {n}" for n in range(100)),
        "other",
    ]
    if then == "the exit":
        logged.handler.close()
    else:
        logged.now += logs.WINDOW_SECS
        logged.log.error(
            "flood %d", 0
        ) if then == "another line" else logged.handler.report_dropped()
    told, *more = logged.lines()[101:]
    assert (told["level"], told["dropped"], told["like"]) == ("error", "150", "flood %d")
    assert [line["msg"] for line in more] == ["flood 0"] * (then == "another line")


@pytest.mark.parametrize(("inode_off_by", "start"), [(0, "<4>"), (1, r"time=[\d-]+T[\d:.]+Z ")])
def test_journald_gets_priorities_only_on_its_own_stream(tmp_path, inode_off_by, start):
    code = "from tallynode.node.support import logs; logs.configure(); logs.logging.warning('a b')"
    with (tmp_path / "log").open("w") as file:
        status = os.fstat(file.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino + inode_off_by}"}
        subprocess.run([sys.executable, "-c", code], stderr=file, env=env, check=True)
    assert re.fullmatch(f'{start}level=warning msg="a b"\n', (tmp_path / "log").read_text())


def test_a_blocked_stream_drops_and_counts_lines_and_reports_them_later():
    reading, writing = os.pipe()
    writer = BackgroundWriter(writing)
    handler = logs.RateLimitedHandler(writer)
    handler.setFormatter(logs.LogfmtFormatter(journald=False))
    for number in range(1000):
        message = f"line {number} {'x' * 1000}"
        handler.handle(logging.LogRecord("", logging.INFO, "", 0, message, None, None))
    assert 0 < writer.dropped_lines < 1000
    with open(reading) as pipe:
        kept = [parsed(pipe.readline().rstrip()) for _ in range(1000 - writer.dropped_lines)]
        assert kept[0]["msg"] == "line 0 " + "x" * 1000
        writer.wait_until_written()
        handler.report_dropped()
        assert int(parsed(pipe.readline().rstrip())["dropped"]) == writer.dropped_lines
    os.close(writing)
