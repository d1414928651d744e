"""Reads the fields that several of the market's forms have."""

import re
from decimal import Decimal

from tallynode.node.console.amounts import Unit
from tallynode.node.console.context import PageRequest
from tallynode.node.console.forms import FieldError, Form
from tallynode.node.console.uploads import store_uploads
from tallynode.node.market import operations as op
from tallynode.wire.admin.market_requests import MAX_WORK_SECS

_DAY_SECS = 86400


async def unit(request: PageRequest) -> Unit:
    info = await request.perform(op.INFO)
    return request.unit(info.network, info.asset)


def work_secs(form: Form) -> int | None:
    """Read the time for the work, which the form has in days. A blank field gives None."""
    if (days := form.optional("days")) is None:
        return None
    is_number = re.fullmatch(r"[0-9]{1,9}|[0-9]{0,9}\.[0-9]{1,9}", days)
    seconds = round(Decimal(days) * _DAY_SECS) if is_number else 0
    if not 0 < seconds <= MAX_WORK_SECS:
        limit = MAX_WORK_SECS // _DAY_SECS
        raise FieldError("days", f"must be a number of days up to {limit}, such as 3 or 0.5")
    return seconds


async def files(request: PageRequest, form: Form) -> list[dict[str, str]] | None:
    """Put the form's files in the artifact store, and return them as a request names them."""
    stored = await store_uploads(request, form.files("data"))
    return [{"ref": ref, "name": name} for ref, name in stored] or None
