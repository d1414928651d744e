"""Reads and validates a posted form."""

import re

from attrs import Factory, frozen
from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException
from starlette.requests import Request

from tallynode.node.support.errors import Refused

MAX_FIELDS = 16


@frozen
class Form:
    """The text fields of a posted form, and its file if it has one."""

    fields: dict[str, str] = Factory(dict)
    file_name: str | None = None
    file: bytes | None = None

    def text(self, name: str) -> str:
        return self.fields.get(name, "")

    def optional(self, name: str) -> str | None:
        """Return a field without surrounding spaces, or None if it is missing or blank."""
        return self.text(name).strip() or None

    def required(self, name: str) -> str:
        if (value := self.optional(name)) is None:
            raise Refused("bad_request", f"the form has no {name}")
        return value

    def amount(self, name: str) -> str | None:
        if (value := self.optional(name)) is None:
            return None
        if not re.fullmatch("[0-9]{1,39}", value):
            why = f"the {name} must be a whole number of up to 39 digits, with no sign or separator"
            raise Refused("bad_request", why)
        return str(int(value))


async def read_form(request: Request) -> Form:
    fields, file_name, file = {}, None, None
    try:
        async with request.form(max_files=1, max_fields=MAX_FIELDS) as posted:
            for name, value in posted.items():
                if isinstance(value, str):
                    # Browsers send each newline of a text area as CRLF.
                    fields[name] = value.replace("\r\n", "\n")
                elif value.filename:
                    file_name, file = value.filename, await value.read()
    except (MultiPartException, FormParserError):
        raise Refused("bad_request", "the form is malformed, or has too many fields") from None
    return Form(fields, file_name, file)
