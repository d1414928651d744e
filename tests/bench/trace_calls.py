"""Runs a `tallynode` command, and records each call of a function in tallynode's own source.

    python trace_calls.py OUTPUT PROGRAM ARGUMENTS...

Recording starts at the first SIGUSR1. When the command ends, OUTPUT gets a JSON list with
[time, the caller's file, the file, the function] for each call. Resuming a coroutine is not a call.
"""

import dis
import functools
import json
import os
import runpy
import signal
import sys
import threading
import time

import tallynode

# The release 5e60d03 installs these folders beside the package `tallynode`, not inside it.
FOLDERS = ("config", "journal", "node", "wire", "tallynode")
ROOT = os.path.dirname(os.path.dirname(os.path.realpath(tallynode.__file__)))

calls = []
recording = False


@functools.cache
def own_file(filename):
    """Return the path of one of tallynode's files from its top folder, or None for other files."""
    path = os.path.relpath(os.path.realpath(filename), ROOT) if os.path.isabs(filename) else ""
    return path if path.partition("/")[0] in FOLDERS else None


@functools.cache
def entry_offset(code):
    """Return the offset at which a frame stands when it is entered for the first time."""
    return next(step.offset for step in dis.get_instructions(code) if step.opname == "RESUME")


def record(frame, event, _):
    if not recording or event != "call":
        return
    code = frame.f_code
    if (file := own_file(code.co_filename)) and frame.f_lasti <= entry_offset(code):
        caller = frame.f_back and own_file(frame.f_back.f_code.co_filename)
        calls.append((time.monotonic(), caller, file, code.co_qualname))


def start_recording(*_):
    global recording
    recording = True
    sys.setprofile(record)


if __name__ == "__main__":
    output, *sys.argv = sys.argv[1:]
    signal.signal(signal.SIGUSR1, start_recording)
    threading.setprofile(record)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        recording = False
        with open(output, "w") as file:
            json.dump(calls, file)
