"""The functions that the console's tests sell. A test lets a task go on by making a file."""

import sys
import time
from pathlib import Path
from typing import Literal


def _wait_for(name):
    while not Path("marks", name).exists():
        time.sleep(0.02)


def translate(
    task,
    text: str,
    language: Literal["French", "German"] = "French",
    max_words: int = 100,
    formal: bool = True,
    terms: list[str] | None = None,
    glossary: Path | None = None,
):
    print("the model is loaded", file=sys.stderr, flush=True)
    task.progress(0.4, "Translating the first part")
    yield f"{language} {max_words} {formal} {terms}: "
    _wait_for("translated")
    yield f"{text} {glossary.name} {glossary.stat().st_size} {task.ask('Which dialect?')}"


def broken(prompt):
    raise RuntimeError(f"The index is damaged.\nIt lacks {'many ' * 40}pages.")
