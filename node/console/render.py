"""Renders the templates, with every value escaped, and defines their filters."""

import secrets
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse

from tallynode.journal.values import SECOND

HEADLINE_CHARACTERS = 100


def headline(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= HEADLINE_CHARACTERS else line[: HEADLINE_CHARACTERS - 1] + "…"


def _after_headline(text: str) -> str:
    """Return the text after its first line, or the whole text if the headline was shortened."""
    first, _, rest = text.strip().partition("\n")
    return rest.strip("\n") if first == headline(text) else text


def _sentence(message: str) -> str:
    """Give an error's message, which is written to follow "error:", a capital and a full stop."""
    first_word = message.partition(" ")[0]
    # A name such as "ada-2" must keep its spelling.
    text = message[:1].upper() + message[1:] if first_word.isalpha() else message
    return text if text.endswith((".", "?", "!")) else f"{text}."


def size(byte_count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if byte_count >> shift:
            return f"{byte_count / (1 << shift):,.1f}".removesuffix(".0") + f" {unit}"
    return "1 byte" if byte_count == 1 else f"{byte_count} bytes"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    headline=headline,
    after_headline=_after_headline,
    number=lambda amount: f"{int(amount):,}",
    sentence=_sentence,
    size=size,
    datetime=lambda seconds: datetime.fromtimestamp(seconds, UTC),
    seconds=lambda nanoseconds: nanoseconds // SECOND,
)
_templates.globals.update(new_key=lambda: secrets.token_hex(16))


def render(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)
