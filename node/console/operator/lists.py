"""The lists of sales and of purchases, with their search and their filters."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tallynode.journal.values import NEVER
from tallynode.node.console import records
from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.forms import FieldError
from tallynode.node.console.operator.acting import bulk_buttons
from tallynode.node.console.operator.entries import Entry, purchase_entry, sale_entry
from tallynode.node.console.search import Search
from tallynode.node.support.errors import Refused

R = TypeVar("R")

PAGE_SIZE = 50
MAX_SEARCH_CHARACTERS = 256
FILTERS = ("status", "payment", "service", "party", "day")


def cursor(request: PageRequest, default: int) -> int:
    if (after := request.query.get("after")) is None:
        return default
    if not re.fullmatch("[0-9]{1,18}", after):
        raise Refused("bad_request", "this list has no such page")
    return int(after)


def split_page(rows: list[tuple[int, R]]) -> tuple[list[R], str | None]:
    """Take rows that were read with a limit of PAGE_SIZE + 1. Return a page and the next cursor."""
    page = rows[:PAGE_SIZE]
    return [record for _, record in page], str(page[-1][0]) if len(rows) > PAGE_SIZE else None


def _list(
    request: PageRequest,
    search: Search[Any, R],
    entry_of: Callable[[PageRequest, R], Entry[R]],
    choices: Mapping[str, Mapping[str, str]],
) -> PageData:
    words = request.query.get("search", "")
    filters = {name: value for name in FILTERS if (value := request.query.get(name))}
    for name, value in {"search": words, **filters}.items():
        if len(value) > MAX_SEARCH_CHARACTERS:
            raise FieldError(name, f"may have at most {MAX_SEARCH_CHARACTERS} characters")
    facets = [records.facet(name, value) for name, value in filters.items()]
    found, older = split_page(search.newest(words, facets, cursor(request, NEVER), PAGE_SIZE + 1))
    listed = [entry_of(request, record) for record in found]
    is_filtered = bool(words.strip() or filters)
    services = {*choices["service"], *(entry.service for entry in listed), filters.get("service")}
    return {
        "entries": listed,
        "next": older,
        "buttons": bulk_buttons(listed),
        "choices": {**choices, "service": {name: name for name in sorted(filter(None, services))}},
        "is_filtered": is_filtered,
        "is_searching": is_filtered and older is None and not search.is_complete,
    }


async def sales(request: PageRequest) -> PageData:
    choices = {
        "status": records.SALE_STATUSES,
        "payment": records.SALE_PAYMENTS,
        "service": {service.id: service.id for service in request.backend.config().services},
    }
    return {"kind": "sale"} | _list(request, request.backend.sales, sale_entry, choices)


async def purchases(request: PageRequest) -> PageData:
    choices = {"status": records.PURCHASE_STATUSES, "payment": records.PAYMENTS, "service": {}}
    return {"kind": "purchase"} | _list(request, request.backend.purchases, purchase_entry, choices)
