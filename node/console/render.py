"""Renders the templates, with every value escaped, and defines their filters."""

import secrets
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse

from tallynode.journal.values import SECOND
from tallynode.wire.admin.market_requests import MAX_ARTIFACT_BYTES

HEADLINE_CHARACTERS = 100


def _headline(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= HEADLINE_CHARACTERS else line[: HEADLINE_CHARACTERS - 1] + "…"


def _after_headline(text: str) -> str:
    """Return the text after its first line, or the whole text if the headline was shortened."""
    first, _, rest = text.strip().partition("\n")
    return rest.strip("\n") if first == _headline(text) else text


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    headline=_headline,
    after_headline=_after_headline,
    number=lambda amount: f"{int(amount):,}",
    signed=lambda amount: f"{int(amount):+,}".replace("-", "\N{MINUS SIGN}") if int(amount) else "",
    datetime=lambda seconds: datetime.fromtimestamp(seconds, UTC),
    seconds=lambda nanoseconds: nanoseconds // SECOND,
)
_templates.globals.update(
    new_key=lambda: secrets.token_hex(16), max_artifact_bytes=MAX_ARTIFACT_BYTES
)


def render(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)
