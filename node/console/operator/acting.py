"""Makes the buttons for one entry or for many, and performs the action of a pressed button."""

from collections.abc import Callable, Sequence
from typing import Any

import trio
from attrs import frozen

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.console.context import PageRequest
from tallynode.node.console.forms import FieldError, Form
from tallynode.node.console.operator import entries
from tallynode.node.console.operator.actions import ACTIONS, Action, TextField
from tallynode.node.console.operator.entries import Entry, total
from tallynode.node.support.errors import Refused

MAX_ENTRIES = 200
MAX_TEXT_BYTES = 1000

_FINDERS: dict[str, Callable[[PageRequest, str], Entry[Any]]] = {
    "sale": entries.find_sale,
    "purchase": entries.find_purchase,
    "payout": entries.find_payout,
}
_BY_VALUE = {f"{kind}:{action.name}": action for kind in ACTIONS for action in ACTIONS[kind]}


@frozen
class Button:
    """A button of a form. Its `value` names the kind of entry and the action."""

    value: str
    label: str
    is_primary: bool
    field: TextField | None


def _money(action: Action[Any], chosen: Sequence[Entry[Any]]) -> str:
    return total(stake for entry in chosen if (stake := action.stake(entry)) is not None)


def buttons_for(entry: Entry[Any]) -> list[Button]:
    buttons = []
    for action in ACTIONS[entry.kind]:
        if action.applies(entry):
            money = _money(action, [entry])
            label = action.words_for(money).button.format(sum=money)
            is_primary = action.is_primary and (entry.is_unresolved or entry.kind == "purchase")
            buttons.append(Button(f"{entry.kind}:{action.name}", label, is_primary, action.field))
    return buttons


def bulk_buttons(listed: Sequence[Entry[Any]]) -> list[Button]:
    """Return a button for each action that some of these entries, all of one kind, allow."""
    return [
        Button(f"{kind}:{action.name}", action.words.button.format(sum="the total"), False, None)
        for kind in {entry.kind for entry in listed}
        for action in ACTIONS[kind]
        if not action.needs_text and any(map(action.applies, listed))
    ]


def _counted(count: int, kind: str) -> str:
    return f"{count} {kind}{'s' * (count != 1)}"


async def _perform(
    request: PageRequest, action: Action[Any], chosen: Sequence[Entry[Any]], text: str
) -> dict[str, Exception]:
    """Act on all entries at once, so that they share disk syncs. Return the errors by entry id."""
    errors: dict[str, Exception] = {}

    async def perform_one(entry: Entry[Any]) -> None:
        try:
            await action.perform(request.backend, entry.record, text)
        except (Refused, JournalUnavailable) as error:
            errors[entry.id] = error

    async with trio.open_nursery() as nursery:
        for entry in chosen:
            nursery.start_soon(perform_one, entry)
    return errors


def _text_for(action: Action[Any], form: Form) -> str:
    if action.field is None:
        return ""
    text = form.required("text") if action.field.required else form.optional("text") or ""
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise FieldError("text", f"may have at most {MAX_TEXT_BYTES:,} bytes")
    return text


async def _answer(request: PageRequest, form: Form) -> str:
    order = entries.find_purchase(request, form.required("entry")).record
    form.required("text")
    await request.backend.requester.reply(order.key, form.text("text"))
    return "Sent your answer."


async def _act(request: PageRequest, form: Form) -> str:
    """Perform the action of the form's button on the form's entries, and say what was done."""
    if (action := _BY_VALUE.get(form.text("act"))) is None:
        raise Refused("bad_request", "this page has no such button")
    kind, ids = form.text("act").partition(":")[0], list(dict.fromkeys(form.all("entry")))
    if not 1 <= len(ids) <= MAX_ENTRIES or (action.needs_text and len(ids) > 1):
        limit = "one" if action.needs_text else f"between 1 and {MAX_ENTRIES}"
        raise Refused("bad_request", f"first tick {limit} of the {kind}s in the list")
    found = [_FINDERS[kind](request, entry_id) for entry_id in ids]
    if not (chosen := [entry for entry in found if action.applies(entry)]):
        what = f"any of the ticked {kind}s" if len(ids) > 1 else f"this {kind} as it stands now"
        raise Refused("wrong_state", f"that button does not apply to {what}; nothing has changed")
    text, money = _text_for(action, form), _money(action, chosen)

    def describe(some: Sequence[Entry[Any]]) -> str:
        return f"this {kind}" if len(ids) == 1 else _counted(len(some), kind)

    words, skipped = action.words_for(money), ""
    if left_out := len(found) - len(chosen):
        skipped = f" The button does not apply to {left_out} more that you ticked."
    if words.consequence is not None:
        form.confirm(
            action.question.format(what=describe(chosen)),
            words.consequence.format(sum=money) + skipped,
            words.button.format(sum=money),
        )
    errors = await _perform(request, action, chosen, text)
    if not (done := [entry for entry in chosen if entry.id not in errors]):
        raise errors[chosen[0].id]
    notice = action.done.format(what=describe(done), sum=_money(action, done)) + skipped
    if errors:
        first = next(iter(errors.values()))
        notice += f" That failed for {_counted(len(errors), kind)}: {first}."
    return notice


async def act(request: PageRequest, form: Form) -> str:
    notice = await (_answer if form.text("act") == "purchase:answer" else _act)(request, form)
    return request.done(request.same_page(request.path), notice)
