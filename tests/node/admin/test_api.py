"""The routes of real daemons, through curl."""

import json
import pkgutil
import re
import socket
import time
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from urllib.parse import urlencode

import pytest
from blake3 import blake3

from tallynode.wire import admin
from tallynode.wire.admin.endpoint import Endpoint
from tallynode.wire.admin.market import MarketOperation
from tests.node.admin.curl import Api, linked
from tests.support.daemon import MOCK, Daemon, eventually, service

ROOT = Path(__file__).parents[3]
KINDS = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}


def conforms(value, schema, document):
    """The part of JSON Schema that replies use. Members that it does not name are faults too."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        return any(conforms(value, option, document) for option in schema["anyOf"])
    if "enum" in schema:
        return value in schema["enum"]
    kind = (KINDS | {"null": type(None), "number": float})[schema["type"]]
    if type(value) is not kind:
        return False
    if kind is list:
        return all(conforms(item, schema["items"], document) for item in value)
    if kind is dict:
        schemas = {
            k: schema.get("properties", {}).get(k, schema.get("additionalProperties"))
            for k in value
        }
        return set(schema.get("required", ())) <= set(value) and all(
            schemas[k] and conforms(item, schemas[k], document) for k, item in value.items()
        )
    return True


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    seller = Daemon(root / "seller", [service("paid", 25), service("free")])
    buyer = Daemon(root / "buyer")
    try:
        seller.api, buyer.api = linked(seller, buyer)
        yield seller, buyer
    finally:
        seller.close()
        buyer.close()
    assert "Traceback" not in seller.log() + buyer.log()


def use_the_market(check, selling, buying):
    def market(method, name, actor=None, api=selling, /, **fields):
        return check(
            api, method, f"/v1/market/{name}", **fields, **({"as": actor} if actor else {})
        )

    market("post", "add_profile", None, buying, at="seller", name="ann")
    market("post", "add_profile", name="bob")
    market("post", "deposit", name="ann", amount="50")
    market("post", "fund", "ann", buying, at="seller", amount="50", key="k")
    market("post", "withdraw", "ann", amount="1")
    market("post", "reopen")
    listing = market("post", "post", "ann", text="work", price="5")["id"]
    market("post", "apply", "bob", listing=listing, text="me")
    market("get", "listing", listing=listing)
    market("get", "search", query="work")
    market("post", "unlist", "ann", listing=listing)
    task = market("post", "hire", "ann", provider="bob", text="work", price="5")["id"]
    market("get", "inbox", "bob")
    for action in ("approve", "artifact"):
        market("post", "do", "bob", task=task, action=action, text="here")
    market("get", "show", "ann", task=task)
    market("get", "attention")
    market("post", "do", "ann", task=task, action="accept")
    market("post", "rate", "ann", task=task, rating=5)
    market("post", "set_profile", name="bob", about="I work")
    market("get", "providers", query="work")
    market("get", "provider", name="bob")
    market("post", "stage_file", "ann", ref="blob:" + "0" * 64, size=1)
    market("post", "use", "ann", buying, at="seller")
    market("get", "in_use", None, buying)
    market("get", "fetch", "ann", task=task, entry=3)
    for name in ("balance", "statement", "tasks"):
        market("get", name, "ann")
    for name in ("info", "profiles", "payouts"):
        market("get", name)
    market("post", "login")
    check(selling, "post", "/v1/console/login")


def test_every_route_answers_as_its_schema_says(daemons, tmp_path):
    seller, buyer = daemons("seller", [service("paid", 25)]), daemons("buyer")
    seller.market = {**MOCK, "console": "127.0.0.1:0"}
    selling, buying = linked(seller, buyer)
    document = selling.get("/v1/openapi.json")
    untried = {(method, path) for path, item in document["paths"].items() for method in item}

    def check(api, method, path, status=200, **fields):
        if method == "get":
            reply = api.call("GET", f"{path}?{urlencode(fields)}")
        elif method == "put":
            reply = api.call("PUT", f"{path}?{urlencode(fields)}", b"file")
        else:
            reply = api.call("POST", path, fields)
        assert reply.status == status, reply
        responses = document["paths"][path][method]["responses"]
        content = responses.get(str(status), responses["default"])["content"]
        if "*/*" not in content:
            assert conforms(reply.json, content[reply.kind]["schema"], document), reply.json
            assert not conforms(reply.json | {"odd": 1}, content[reply.kind]["schema"], document)
        if status == 200:
            untried.discard((method, path))
        return reply.json

    def pay(task_id):
        order = {"peer": "seller", "task_id": task_id}
        check(buying, "post", "/v1/orders/prepare", **order, service="paid", prompt="hi")
        check(buying, "post", "/v1/orders/purchase", **order)
        return order, {"owner": str(buyer.node_id), "task_id": task_id}

    with selling.events() as sold, buying.events() as bought:
        check(buying, "post", "/v1/unpin", peer="seller")
        assert check(buying, "post", "/v1/ping", peer="seller", timeout_secs=30)["ok"]
        assert check(buying, "get", "/v1/peers")["items"]
        check(buying, "get", "/v1/describe", peer="seller")
        assert check(buying, "get", "/v1/find", service="paid")["items"]
        check(buying, "post", "/v1/buy", peer="seller", service="paid", prompt="fail")
        check(buying, "post", "/v1/buy", peer="seller", service="absent", prompt="hi")
        order, task = pay("ran")
        for step in ("submit", "status", "cancel"):
            check(buying, "post", f"/v1/orders/{step}", **order)
        eventually(lambda: check(selling, "get", "/v1/tasks/show", **task)["state"] != "running")
        check(selling, "get", "/v1/tasks/output", **task)
        for api, path, key in (
            (selling, "/v1/tasks/follow", task),
            (buying, "/v1/orders/follow", order),
        ):
            line = json.loads(api.call("GET", f"{path}?{urlencode(key)}").body)
            [content] = document["paths"][path]["get"]["responses"]["200"]["content"].values()
            assert line["type"] == "ended" and conforms(line, content["schema"], document)
            untried.remove(("get", path))
        check(buying, "post", "/v1/orders/reply", 409, **order, text="yes")
        ref = f"blob:{blake3(b'file').hexdigest()}"
        check(buying, "post", "/v1/artifacts/begin", ref=ref, size=4)
        check(buying, "put", "/v1/artifacts/piece", ref=ref, offset=0)
        assert check(buying, "post", "/v1/artifacts/seal", ref=ref)["whole"]
        big = {"peer": "seller", "task_id": "big"}
        work = {"service": "paid", "prompt": "big:5000", "attachments": [{"ref": ref}]}
        assert check(buying, "post", "/v1/buy", **big, **work)["result"] == "x" * 5000
        check(buying, "post", "/v1/orders/fetch", **big)
        check(buying, "get", "/v1/orders/result", **big)
        check(buying, "get", "/v1/artifacts")
        check(selling, "post", "/v1/tasks/refund", **task)
        check(selling, "post", "/v1/tasks/refund", 409, **task)
        check(selling, "post", "/v1/tasks/payment", 409, **task, finding="not_paid")
        eventually(lambda: selling.call("POST", "/v1/tasks/forget", task).status == 200)
        check(buying, "get", "/v1/orders/show", **order)
        check(buying, "get", "/v1/orders/show", 404, peer="seller", task_id="absent")
        slow = {"peer": "seller", "task_id": "slow", "service": "paid", "prompt": "sleep:600"}
        check(buying, "post", "/v1/buy", **slow, wait=False)
        slow = task | {"task_id": "slow"}
        check(selling, "post", "/v1/tasks/cancel", **slow)
        eventually(
            lambda: selling.get("/v1/tasks/show?" + urlencode(slow))["payment"] == "refunded"
        )
        order, task = pay("stranded")
        lines = sold() + bought()
    use_the_market(check, selling, buying)
    turn = {"key": "big", "task": "t", "number": 0, "context": "c", "digest": "d", "skill": "s"}
    turn |= {"peer": "seller", "service": "paid", "structured": False, "message": "hi"}
    assert check(buying, "post", "/v1/conversations/add", **turn)["order"]
    check(buying, "post", "/v1/conversations/end", key="big", how="cancelled", reason="enough")
    assert check(buying, "get", "/v1/conversations/show", task="t", messages="true")["items"]
    assert check(buying, "get", "/v1/conversations")["items"]
    assert check(buying, "post", "/v1/orders/claim", task_id="mcp-t", client="c")["is_open"]
    assert check(buying, "post", "/v1/conversations/adopt", client="c") == {"messages": 1}
    seller.kill()
    seller.start()
    assert check(selling, "get", "/v1/unresolved")["tasks"]
    assert check(selling, "get", "/v1/status")["unresolved"]["oldest_secs"] >= 0
    assert not check(selling, "post", "/v1/tasks/refund-unresolved", service="none")["items"]
    unknown = task | {"task_id": "unknown"}
    assert check(selling, "post", "/v1/tasks/refund-many", tasks=[unknown])["refused"]
    check(selling, "post", "/v1/tasks/resolve", **task, failed="by hand")
    check(selling, "post", "/v1/tasks/cancel", 409, **task)
    check(selling, "post", "/v1/tasks/forget", **task)
    check(buying, "post", "/v1/orders/resolve", **order, resolution="closed")
    check(buying, "post", "/v1/orders/resolve-many", resolution="closed", service="none")
    weighed = {"peer": "seller", "task_id": "weighed"}
    check(buying, "post", "/v1/orders/prepare", **weighed, service="paid", prompt="hi")
    for decision in ("approve", "deny"):
        check(buying, "post", f"/v1/orders/{decision}", **weighed)
    buyer.spend[0]["prepay"] = "10000"
    buyer.reload()
    check(buying, "post", "/v1/buy", peer="seller", service="paid", prompt="hi")
    assert check(buying, "get", "/v1/prepaid")["items"]
    assert check(buying, "post", "/v1/prepaid/withdraw", peer="seller")["items"]
    check(selling, "post", "/v1/backup", file=str(tmp_path / "copy.db"))
    for api in (selling, buying):
        for path in ("status", "tasks", "orders", "earnings", "unresolved", "openapi.json"):
            check(api, "get", f"/v1/{path}")
        check(api, "get", "/v1/spend")
        check(api, "get", "/v1/prepaid")
        check(api, "get", "/metrics")
        check(api, "post", "/v1/verify")
        check(api, "post", "/v1/reload")
        check(api, "post", "/v1/mesh/owner", peer=str(seller.node_id))
    check(selling, "post", "/v1/members/confirm", peers=[str(buyer.node_id)])
    assert check(selling, "get", "/v1/members")["items"]
    check(selling, "post", "/v1/mesh/rotate")
    assert check(selling, "post", "/v1/members/remove", peers=[str(buyer.node_id)])["removed"]

    content = document["paths"]["/v1/events"]["get"]["responses"]["200"]["content"]
    assert {line["type"] for line in lines} == {"hello", "task", "order"}
    assert all(
        conforms(line, content["application/x-ndjson"]["schema"], document) for line in lines
    )
    needs_a_chain = {
        ("get", "/v1/wallet"),
        ("post", "/v1/fetch"),
        ("post", "/v1/tasks/payment"),
        ("post", "/v1/market/cancel_payout"),
        ("post", "/v1/market/record_payout"),
    }
    tested_elsewhere = {("post", "/v1/orders/reply"), ("post", "/v1/prepaid/resolve")}
    assert untried == {("get", "/v1/events"), *tested_elsewhere, *needs_a_chain}


def test_the_manual_and_the_declarations_name_the_routes_that_exist(pair):
    paths = pair[0].api.get("/v1/openapi.json")["paths"]
    described = {
        (method.upper(), path, "yes" * operation["x-read-only-access"])
        for path, item in paths.items()
        for method, operation in item.items()
    }
    manual = (ROOT / "docs/reference/api.md").read_text()
    named = set(re.findall(r"(?m)^\| `(GET|POST|PUT) (\S+)` \|.*\| (yes|) ?\|$", manual))
    market = (ROOT / "docs/reference/market.md").read_text()
    for method, names in re.findall(r"(?m)^- (GET|POST): ([^.]+)\.", market):
        named |= {(method, f"/v1/market/{name}", "") for name in re.findall(r"`(\w+)`", names)}
    assert named == described
    modules = pkgutil.iter_modules(admin.__path__, "tallynode.wire.admin.")
    values = [value for found in modules for value in vars(import_module(found.name)).values()]
    endpoints = [value.endpoint for value in values if isinstance(value, MarketOperation)]
    endpoints += [value for value in values if isinstance(value, Endpoint)]
    declared = {(endpoint.method, endpoint.path) for endpoint in endpoints}
    assert declared == {(method, path) for method, path, _ in described}


def test_events_tell_the_history_of_the_task_asked_for(pair):
    seller, buyer = pair
    with seller.api.events("?task_id=e2") as sold, buyer.api.events("?task_id=e2") as bought:
        buyer.api.buy("paid", "other", "e1")
        buyer.api.buy("paid", "hello", "e2")
        for lines, kind, api, query in (
            (sold, "task", seller.api, f"/v1/tasks/show?owner={buyer.node_id}"),
            (bought, "order", buyer.api, "/v1/orders/show?peer=seller"),
        ):
            eventually(lambda lines=lines: lines()[-1].get("event") == "completed")
            hello, *changes = lines()
            assert hello == {"type": "hello"}
            history = api.get(f"{query}&task_id=e2")["history"]
            assert [{"at": change["at"], "event": change["event"]} for change in changes] == history
            assert changes[-1][kind]["result_ref"] == "hello"


def test_a_released_reservation_is_an_event(pair):
    seller, buyer = pair
    order = {"peer": "seller", "task_id": "released"}
    with seller.api.events("?task_id=released") as sold:
        buyer.api.post("/v1/orders/prepare", **order, service="paid", prompt="hi")
        buyer.api.post("/v1/orders/cancel", **order)
        eventually(lambda: [change["event"] for change in sold()[1:]] == ["reserved", "released"])


def test_earnings_and_status_follow_the_money(daemons):
    seller, buyer = daemons("seller", [service("a", 25), service("b", 7)]), daemons("buyer")
    selling, buying = linked(seller, buyer)
    assert selling.get("/v1/status")["earnings"] == [{**MOCK, "today": "0", "total": "0"}]
    today = datetime.now(UTC).date()
    for number, name in enumerate("aab"):
        buying.buy(name, "hi", f"t{number}")
    selling.post("/v1/tasks/refund", owner=str(buyer.node_id), task_id="t0")
    eventually(lambda: buying.get("/v1/status")["spend"][0]["today"] == "32")
    buying.buy("b", "sleep:60", "slow", wait=False)
    status, spend = selling.get("/v1/status"), buying.get("/v1/status")["spend"]
    if datetime.now(UTC).date() != today:
        return  # Midnight split the figures.
    assert status["earnings"] == [{**MOCK, "today": "39", "total": "39"}]
    assert spend == [{**MOCK, "today": "39", "max_per_day": "1000000000"}]
    assert (status["running"], status["stopping"]) == (1, False)
    assert status["unresolved"] == {"tasks": 0, "orders": 0, "oldest_secs": None}
    assert abs(status["now"] - time.time()) < 60
    row = {"day": str(today), **MOCK, "sales": 2}
    rows = [
        row | {"service": "a", "paid": "50", "refunds": 1, "refunded": "25", "net": "25"},
        row | {"service": "b", "paid": "14", "refunds": 0, "refunded": "0", "net": "14"},
    ]
    for query, expected in {
        "": rows,
        f"since={today}&until={today}": rows,
        f"since={today + timedelta(1)}": [],
        f"until={today - timedelta(1)}": [],
    }.items():
        assert selling.get(f"/v1/earnings?{query}") == {"items": expected}
    seller.process.terminate()
    eventually(lambda: selling.get("/v1/status")["stopping"])


def test_pages_join_up(pair):
    seller, buyer = pair
    for number in range(5):
        buyer.api.buy("free", "hi", f"page{number}")
    for api, path in ((seller.api, "/v1/tasks"), (buyer.api, "/v1/orders")):
        items, after = [], "0"
        while after is not None:
            page = api.get(f"{path}?limit=2&after={after}")
            assert len(page["items"]) <= 2
            items, after = items + page["items"], page["next"]
        assert len(items) >= 5 and items == api.get(path)["items"]


WORK = {"peer": "seller", "service": "free", "prompt": "hi"}


@pytest.mark.parametrize(
    ("method", "target", "body", "status"),
    [
        ("GET", "/v1/earnings?since=2026-02-30", None, 400),
        ("GET", "/v1/earnings?since=1.2.2026", None, 400),
        ("GET", "/v1/earnings?since=2026-02-02&until=2026-02-01", None, 400),
        ("GET", "/v1/tasks?limit=0", None, 400),
        ("GET", "/v1/tasks?limit=1001", None, 400),
        ("GET", f"/v1/orders?after={2**63}", None, 400),
        ("GET", "/v1/tasks/show?owner=local&task_id=%00", None, 404),
        ("GET", f"/v1/tasks/show?owner={2**64}&task_id=a", None, 404),
        ("GET", "/v1/describe?peer=7", None, 404),
        ("GET", "/v1/events?task=a", None, 400),
        ("POST", "/v1/events", None, 405),
        ("OPTIONS", "/", None, 404),
        ("POST", "/v1/buy", b"\xff", 400),
        ("POST", "/v1/buy", b"[" * 100_000, 400),
        ("POST", "/v1/buy", b" " * 2_000_000, 413),
        ("POST", "/v1/buy", WORK | {"max_price": "-1"}, 400),
        ("POST", "/v1/buy", WORK | {"max_price": "9" * 5000}, 400),
        ("POST", "/v1/buy", WORK | {"peer": "nobody"}, 404),
        ("POST", "/v1/backup", {"file": "relative.db"}, 400),
        ("POST", "/v1/backup", {"file": "/" + "a" * 300}, 503),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_odd_request_gets_a_problem(pair, method, target, body, status):
    reply = pair[1].api.call(method, target, body)
    assert (reply.status, reply.kind) == (status, "application/problem+json"), reply
    of_purchase = (
        {"task_id", "state", "result_ref"} if (target, status) == ("/v1/buy", 404) else set()
    )
    assert reply.json.keys() == {"title", "status", "detail", "code"} | of_purchase


def test_what_is_not_http2_ends_only_its_connection(pair, monkeypatch):
    _, buyer = pair
    monkeypatch.chdir(buyer.directory)
    with buyer.api.events("?task_id=after") as lines:
        for data in (b"GET / HTTP/1.0\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(99)):
            with socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(30)
                sock.connect("admin.sock")
                sock.sendall(data)
                assert sock.makefile("rb").read()
        buyer.api.buy("free", "hi", "after")
        eventually(lambda: lines()[-1].get("event") == "completed")


def test_a_deep_socket_is_replaced_when_stale_and_kept_when_live(daemons):
    daemon = daemons("d" * 120).start()
    assert daemon.cli("run").returncode == 75
    assert daemon.json("status")["node_id"] == str(daemon.node_id)
    daemon.kill()
    assert (daemon.directory / "admin.sock").is_socket()
    assert Api(daemon.start()).get("/v1/status")["node_id"] == str(daemon.node_id)
    assert daemon.stop() == 0

    with pytest.MonkeyPatch.context() as patch, socket.socket(socket.AF_UNIX) as other:
        patch.chdir(daemon.directory)
        other.bind("admin.sock")
        other.listen()
        done = daemon.cli("run", "--json")
    assert done.returncode == 1
    assert "another process is listening" in json.loads(done.stdout)["detail"]
