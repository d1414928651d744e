"""Reads and validates a posted form, and asks the user before an act that cannot be undone."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import BinaryIO

import msgspec
from attrs import Factory, frozen
from blake3 import blake3
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.types import Message

from tallynode.node.console.amounts import Unit
from tallynode.node.support.errors import Refused
from tallynode.node.support.web import read_body, renew_deadline

MAX_FIELDS = 512
MAX_FILES = 32
MAX_FORM_BYTES = 1 << 20  # A page that takes files allows for those on top of this.

# Beside each field, the macros put a hidden field with this prefix, which holds the field's label.
_LABEL = "label:"
_CONFIRMED = "confirmed"


class FieldError(Refused):
    """One field has a bad value. `problem` continues a sentence that begins with its label."""

    def __init__(self, field: str, problem: str, code: str = "bad_request") -> None:
        super().__init__(code, f"{field} {problem}")
        self.field = field
        self.problem = problem


def field_error(error: msgspec.ValidationError) -> FieldError:
    """Reword msgspec's complaint about a request that was made from a form or a query."""
    message = str(error)
    if missing := re.search(r"missing required field `(\w+)`", message):
        return FieldError(missing[1], "must be filled in")
    field = found[1] if (found := re.search(r"at `\$\.(\w+)", message)) else "form"
    for pattern, problem in (
        (r"`str` of length <= (\d+)", "may have at most {} characters"),
        (r"`str` of length >= (\d+)", "must be filled in"),
        (r"`int` <= (\d+)", "may be at most {}"),
        (r"`int` >= (\d+)", "must be at least {}"),
        (r"Expected `(int)", "must be a whole number"),
    ):
        if limit := re.search(pattern, message):
            return FieldError(field, problem.format(limit[1]))
    return FieldError(field, "has a value that cannot be used")


class Unconfirmed(Exception):
    """The user must answer a question before the form takes effect."""

    def __init__(self, question: str, consequence: str, button: str) -> None:
        super().__init__(question)
        self.question = question
        self.consequence = consequence
        self.button = button
        # The answer is bound to the words, so a sum that has changed is asked about again.
        self.token = blake3(repr((question, consequence, button)).encode()).hexdigest(8)


@frozen
class Upload:
    """A file that came with a form. `file` is a temporary file, which lasts for the request."""

    name: str
    size: int
    file: BinaryIO


@frozen
class Form:
    """The fields of a posted form. `pairs` has the text fields, of which a name may repeat."""

    pairs: list[tuple[str, str]] = Factory(list)
    uploads: list[tuple[str, Upload]] = Factory(list)
    is_truncated: bool = False  # The form was over its limit, and only its start has been read.

    @property
    def fields(self) -> dict[str, str]:
        return dict(self.pairs)

    def text(self, name: str) -> str:
        return self.fields.get(name, "")

    def all(self, name: str) -> list[str]:
        """Return the value of each ticked box that has this name."""
        return [value for field, value in self.pairs if field == name]

    def files(self, name: str) -> list[Upload]:
        return [upload for field, upload in self.uploads if field == name]

    def optional(self, name: str) -> str | None:
        """Return a field without surrounding spaces, or None if it is missing or blank."""
        return self.text(name).strip() or None

    def required(self, name: str) -> str:
        if (value := self.optional(name)) is None:
            raise FieldError(name, "must be filled in")
        return value

    def amount(self, name: str, unit: Unit) -> str | None:
        """Read a field that is in `unit`. Return its atomic units, or None if it is blank."""
        if (value := self.optional(name)) is None:
            return None
        try:
            return str(unit.parse(value))
        except ValueError as error:
            raise FieldError(name, str(error)) from None

    def confirm(self, question: str, consequence: str, button: str) -> None:
        """Return only if the user has said yes to this question. Call this before any change.

        Otherwise the console shows the question, and a yes sends the same form again.
        """
        asked = Unconfirmed(question, consequence, button)
        if self.text(_CONFIRMED) != asked.token:
            raise asked

    def label(self, name: str) -> str:
        return self.text(_LABEL + name) or name.replace("_", " ").capitalize()

    @property
    def typed(self) -> list[tuple[str, str]]:
        """The label and the value of each field that the user has filled in."""
        return [
            (self.label(name), value)
            for name, value in self.pairs
            if value and (name == "text" or self.text(_LABEL + name))
        ]


class _LimitedBody:
    """Passes on the first `limit` bytes of a request's body, and drops the rest."""

    def __init__(self, request: Request, limit: int) -> None:
        self._request = request
        self._remaining = limit
        self.is_truncated = False

    async def receive(self) -> Message:
        message = await self._request.receive()
        if message["type"] != "http.request":
            return message
        if len(body := message["body"]) > self._remaining:
            self.is_truncated = True
            if message["more_body"]:
                await read_body(self._request.receive, 0)
            return {**message, "body": body[: self._remaining], "more_body": False}
        # A large file may take as long as it needs, provided that each megabyte arrives in time.
        if self._remaining >> 20 != (self._remaining - len(body)) >> 20:
            renew_deadline(self._request.scope)
        self._remaining -= len(body)
        return message


def _form_of(posted: FormData, is_truncated: bool) -> Form:
    form = Form(is_truncated=is_truncated)
    for name, value in posted.multi_items():
        if isinstance(value, str):
            # Browsers send each newline of a text area as CRLF.
            form.pairs.append((name, value.replace("\r\n", "\n")))
        elif value.filename:
            form.uploads.append((name, Upload(value.filename, value.size or 0, value.file)))
    return form


@asynccontextmanager
async def read_form(request: Request, max_file_bytes: int) -> AsyncIterator[Form]:
    """Read a request's form. The form's files are deleted at the end of the block."""
    body = _LimitedBody(request, MAX_FORM_BYTES + max_file_bytes)
    try:
        posted = await Request(request.scope, body.receive).form(
            max_files=MAX_FILES, max_fields=MAX_FIELDS
        )
    except (MultiPartException, FormParserError, HTTPException):
        why = f"the form is malformed, or has over {MAX_FIELDS} fields or {MAX_FILES} files"
        raise Refused("bad_request", why) from None
    except OSError as error:
        raise Refused("no_space", f"the file could not be stored: {error.strerror}") from None
    try:
        yield _form_of(posted, body.is_truncated)
    finally:
        await posted.close()
