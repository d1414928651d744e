"""A service that reports, asks and buys. The prompt is a verb and its argument."""

import os
import sys
import time


def _wait_for(name):
    while not os.path.exists(f"marks/{name}"):
        time.sleep(0.02)


def _write(gate, task):
    print("warming up", file=sys.stderr)
    task.progress(0.5, "half way")
    yield "one\n"
    _wait_for(gate)
    yield "two"


def _flood(gate, task):
    yield from _write(gate, task)
    while True:
        yield "x" * 1000


async def _ask_on_the_loop(task):
    return await task.ask("Which colour?")


def work(prompt, task):
    verb, _, argument = prompt.partition(" ")
    if verb == "write":
        return _write(argument, task)
    if verb == "flood":
        return _flood(argument, task)
    if verb == "ask":
        return f"{task.ask('Which colour?')} {task.ask('Which size?')}"
    if verb == "await":
        return _ask_on_the_loop(task)
    return task.buy("supplier", "echo", argument)
