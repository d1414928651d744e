"""In every state and through each interface, an action is allowed exactly when it is listed."""

import pytest

from tallynode.client.failure import Failure
from tallynode.node.market.rules import ACTIONS
from tests.support.console import Console

C, P, OUTSIDER, OPERATOR = "client", "provider", "outsider", None
FIELDS = {"negotiate": {"price": "7"}, "rule": {"ruling": "split", "price": "3"}}
TEXT = "some words"
OWN_TO_A_TASK = ("id", "listing", "created_at", "updated_at", "due_at")

# How each state is reached from approved work.
AFTER_APPROVAL = {
    "working": [],
    "working with an artifact": [(P, "artifact")],
    "paused by the client": [(C, "pause")],
    "paused by the provider": [(P, "pause")],
    "delivered": [(P, "deliver")],
    "continued": [(P, "deliver"), (C, "continue")],
    "disputed without work": [(P, "dispute")],
    "disputed with work": [(P, "deliver"), (C, "dispute")],
    "completed": [(P, "deliver"), (C, "accept")],
    "ruled on": [(C, "dispute"), (OPERATOR, "rule")],
    "cancelled at work": [(C, "cancel")],
}
STATES = {
    (kind, name): steps
    for kind, decider, asker in (("hire", P, C), ("application", C, P))
    for name, steps in {
        "submitted": [],
        "countered": [(decider, "negotiate")],
        "rejected": [(decider, "reject")],
        "cancelled": [(asker, "cancel")],
        **{name: [(decider, "approve"), *rest] for name, rest in AFTER_APPROVAL.items()},
    }.items()
}


def answer(call, *arguments, **fields):
    try:
        return call(
            *arguments, **{name: value for name, value in fields.items() if value is not None}
        )
    except Failure as failure:
        return {"code": failure.code, "detail": failure.detail}


class Api:
    def __init__(self, client, at=None):
        self.client, self.at = client, at

    def show(self, task, viewer):
        return answer(self.client.get, "/v1/market/show", task=task, at=self.at, **{"as": viewer})

    def do(self, task, viewer, action):
        fields = {"as": viewer, "at": self.at, "text": TEXT, **FIELDS.get(action, {})}
        if action == "approve":
            fields["price"] = self.show(task, viewer).get("price")
        return answer(self.client.post, "/v1/market/do", task=task, action=action, **fields)


class CommandLine:
    def __init__(self, cli, daemon):
        self.cli, self.daemon = cli, daemon

    def run(self, viewer, *words):
        done = self.cli(self.daemon, *words, *(["--as", viewer] if viewer else []), "--json")
        assert done.status == ("code" in done.value)
        return (
            {name: done.value[name] for name in ("code", "detail")} if done.status else done.value
        )

    def show(self, task, viewer):
        return self.run(viewer, "show", task)

    def do(self, task, viewer, action):
        if (viewer, action) == (OPERATOR, "rule"):
            return self.run(viewer, "rule", task, "--split", "3", TEXT)
        price = ["--price", "7"] if action == "negotiate" else []
        if action == "approve":
            price = ["--price", self.show(task, viewer).get("price", "0")]
        return self.run(viewer, "do", task, action, TEXT, *price)


def reach(api, kind, steps):
    post, work = api.client.post, {"as": C, "text": "the work", "price": "10"}
    if kind == "hire":
        task = post("/v1/market/hire", provider=P, **work)["id"]
    else:
        listing = post("/v1/market/post", **work)["id"]
        task = post("/v1/market/apply", listing=listing, text="me", **{"as": P})["id"]
    for viewer, action in steps:
        assert "code" not in api.do(task, viewer, action)
    return task


def without(record, *names):
    return {name: value for name, value in record.items() if name not in names}


@pytest.fixture(scope="session")
def web(pair):
    return Console(pair.host.json("market", "login")["url"])


@pytest.mark.parametrize(("kind", "state"), STATES)
def test_an_action_is_taken_exactly_when_it_is_listed(pair, api, cli, web, kind, state):
    local, mesh = Api(api.host), Api(api.guest, "host")
    shared = reach(local, kind, STATES[kind, state])
    before = local.show(shared, OPERATOR)
    for viewer in (C, P, OUTSIDER, OPERATOR):
        local.show(shared, viewer)  # This marks the task as read, so that all views are equal.
        interfaces = [local, CommandLine(cli, pair.host), *([mesh] if viewer else [])]
        views = [without(interface.show(shared, viewer), "next") for interface in interfaces]
        assert views == [views[0]] * len(interfaces)
        assert views[0].get("code") == ("no_such_task" if viewer == OUTSIDER else None)
        assert web.buttons(shared, viewer) == set(views[0].get("allowed_actions", ()))
        for action in ACTIONS:
            form = {"text": TEXT, **FIELDS.get(action, {})}
            if action in views[0].get("allowed_actions", ()):
                tasks = [reach(local, kind, STATES[kind, state]) for _ in interfaces]
                answers = [
                    without(interface.do(task, viewer, action), *OWN_TO_A_TASK)
                    for interface, task in zip(interfaces, tasks, strict=True)
                ]
                assert answers[0].get("version") == before["version"] + 1, (viewer, action)
                task = reach(local, kind, STATES[kind, state])
                assert web.do(task, viewer, action, **form) is None, (viewer, action)
                answers.append(without(local.show(task, viewer), *OWN_TO_A_TASK, "thread", "next"))
            else:
                answers = [interface.do(shared, viewer, action) for interface in interfaces]
                code = "no_such_task" if viewer == OUTSIDER else "not_allowed"
                assert answers[0].get("code") == code, (viewer, action)
                said = web.do(shared, viewer, action, version=before["version"], **form)
                assert said.strip().rstrip(".").lower() == answers[0]["detail"].lower()
            assert answers == [answers[0]] * len(answers), (viewer, action)
            if viewer is OPERATOR:
                assert mesh.do(shared, viewer, action)["code"] == "forbidden"
    assert local.show(shared, OPERATOR) == before
