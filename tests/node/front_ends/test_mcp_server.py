"""`tallynode mcp` under the official client, in front of real daemons."""

import io
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio
from mcp import Client, StdioServerParameters
from mcp.types import Implementation

from tallynode.client import purchases
from tallynode.client.asynchronous import AsyncClient
from tallynode.node.mcp import buying, market, offers, server
from tallynode.wire.admin.endpoint import Endpoint, NoFields
from tests.support.daemon import TALLYNODE
from tests.support.manual import blocks
from tests.support.netnode import get, post, spent

READS = "providers info balance statement search listing inbox tasks show fetch"
REACHABLE = {
    *("GET /v1/status", "GET /v1/find", "GET /v1/describe", "GET /v1/orders/show"),
    *("POST /v1/buy", "POST /v1/orders/cancel", "GET /v1/orders/result"),
    *("GET /v1/orders/follow", "POST /v1/orders/reply", "POST /v1/orders/claim"),
    *("POST /v1/artifacts/begin", "PUT /v1/artifacts/piece", "POST /v1/artifacts/seal"),
    *(f"GET /v1/market/{name}" for name in READS.split()),
    *(f"POST /v1/market/{name}" for name in ("hire", "post", "apply", "unlist", "do", "rate")),
}


class Model:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, *, fails=False, progress=None, **arguments):
        result = await self.client.call_tool(tool, arguments, progress_callback=progress)
        assert result.is_error == fails, result
        assert [json.loads(block.text) for block in result.content] == [result.structured_content]
        return result.structured_content

    async def buy(self, task_id, prompt="hi", service="echo", **more):
        work = {"peer": "seller", "service": service, "prompt": prompt, "task_id": task_id}
        return await self("buy", **{"wait_secs": 120} | work | more)


@asynccontextmanager
async def model(daemon, *profiles, max_price=None, name="mcp"):
    """The same server in this process, which spares each test the SDK's start."""
    admin = AsyncClient(daemon.directory, allowed=server.ENDPOINTS)
    async with trio.open_nursery() as nursery:
        tools = offers.OfferTools(admin, max_price).tools()
        tools += buying.BuyingTools(nursery, admin, max_price).tools()
        tools += market.MarketTools(admin, profiles, None).tools()
        async with Client(
            server.make_server(tools), client_info=Implementation(name=name, version="1")
        ) as client:
            yield Model(client)
        nursery.cancel_scope.cancel()


@pytest.fixture(scope="session")  # The profiles last as long as the daemon does.
def profiles(mesh):
    for name in ("shop", "writer", "treasury"):
        post(mesh.buyer, "/v1/market/add_profile", name=name)
        post(mesh.buyer, "/v1/market/deposit", name=name, amount="1000")


async def test_the_manuals_example_buys_from_net(mesh, net, profiles):
    example = "guide/buying.md#buy-through-mcp"
    (entry,) = json.loads(blocks(example, "json")[0])["mcpServers"].values()
    arguments = [
        word.replace("/home/me/buyer", str(mesh.buyer.directory)) for word in entry["args"]
    ]
    before = spent(mesh.buyer)
    async with Client(StdioServerParameters(command=TALLYNODE, args=arguments)) as client:
        ask = Model(client)
        names = {tool.name for tool in (await client.list_tools()).tools}
        others = {name for name in names if not name.startswith("market")}
        assert others == {"find", "price", "buy", "status", "reply", "cancel"} and names > others
        lines = blocks(example, "text")[0].splitlines()
        for line, shown in zip(lines[::2], lines[1::2], strict=True):
            tool, _, given = line.partition(" ")
            answer = await ask(tool, **json.loads(given))
            assert json.loads(shown.strip().replace(", …", "")).items() <= answer.items()
        refused = await ask.buy("over", service="dear", fails=True)
        assert refused["state"] == "refused"
    assert (net.runs("mcp-report-1"), spent(mesh.buyer) - before) == (1, 7)


async def test_with_no_flags_a_model_finds_buys_and_reads_listings(mesh, profiles):
    listing = post(mesh.buyer, "/v1/market/post", text="A ladle", price="5", **{"as": "shop"})["id"]
    command = StdioServerParameters(
        command=TALLYNODE, args=["mcp"], env={"TALLYNODE_CONFIG": str(mesh.buyer.config)}
    )
    async with Client(command) as client:
        ask = Model(client)
        (offer,) = (await ask("find", service="echo"))["offers"]
        bought = await ask("buy", peer=offer["node_id"], service="echo", prompt="hi")
        key = {"peer": "seller", "task_id": bought["task_id"]}
        assert (await ask("status", **key, wait_secs=120))["result"] == "hi"
        assert get(mesh.buyer, "/v1/orders/show", **key)["state"] == "completed"
        (found,) = (await ask("market_search", query="ladle"))["items"]
        assert found == await ask("market_listing", listing=listing)
        assert found["allowed_actions"] == []
        assert (await ask("market_search", fails=True, **{"as": "shop"}))["code"] == "forbidden"


async def test_a_model_cannot_read_cancel_or_pay_an_order_of_the_operators(mesh):
    key = {"peer": "seller", "task_id": "private"}
    post(mesh.buyer, "/v1/orders/prepare", service="echo", prompt="hi", **key)
    async with model(mesh.buyer) as ask:
        for tool in ("status", "cancel"):
            assert (await ask(tool, **key, fails=True))["code"] == "no_such_order"
        assert (await ask.buy("private"))["task_id"] == "mcp-private"
    assert get(mesh.buyer, "/v1/orders/show", **key)["phase"] == "prepared"


async def test_a_client_cannot_reach_the_task_ids_of_another(mesh):
    key = {"peer": "seller", "task_id": "shared"}
    async with model(mesh.buyer, name="first") as ask:
        await ask.buy("shared", "secret")
    async with model(mesh.buyer, name="second") as ask:
        assert (await ask.buy("shared", "secret", fails=True))["code"] == "task_id_conflict"
        for tool, more in (("status", {}), ("cancel", {}), ("reply", {"text": "yes"})):
            assert (await ask(tool, **key, **more, fails=True))["code"] == "no_such_order"
    async with model(mesh.buyer, name="first") as ask:
        assert (await ask("status", **key))["result"] == "secret"


async def test_a_model_attaches_files_by_their_contents(mesh):
    async with model(mesh.buyer) as ask:
        files = {"files": {"b.txt": "text"}, "files_base64": {"a.bin": "AAEC"}}
        for _ in range(2):
            assert (await ask.buy("files", **files))["state"] == "completed"
        refused = await ask.buy("bad-file", files_base64={"a.bin": "?"}, fails=True)
        assert "not valid base64" in refused["error"]
    sale = get(mesh.seller, "/v1/tasks/show", owner=str(mesh.buyer.node_id), task_id="mcp-files")
    assert sale["attachments"] == ["a.bin", "b.txt"]


async def test_every_argument_has_one_type_and_a_pattern_that_javascript_reads(mesh):
    async with model(mesh.buyer) as ask:
        tools = (await ask.client.list_tools()).tools
    fields = [field for tool in tools for field in tool.input_schema["properties"].values()]
    assert {field["type"] for field in fields} == {"string", "integer", "boolean", "object"}
    assert {
        field["pattern"][0] + field["pattern"][-1] for field in fields if "pattern" in field
    } == {"^$"}


async def test_find_and_price_pay_nothing(mesh):
    before = spent(mesh.buyer)
    async with model(mesh.buyer) as ask:
        price = await ask("price", peer="seller", service="echo")
        assert (price["amount"], price["description"]) == ("25", "Says it back.")
        (offer,) = (await ask("find", service="echo"))["offers"]
        assert (offer["node_id"], offer["amount"]) == (str(mesh.seller.node_id), "25")
        assert {"echo", "dear"} <= {offer["service_id"] for offer in (await ask("find"))["offers"]}
        missing = await ask("price", peer="seller", service="none", fails=True)
        assert missing["code"] == "no_such_service"
    assert spent(mesh.buyer) == before


async def test_a_task_id_buys_once_and_only_its_own_work(mesh):
    before, text = spent(mesh.buyer), '"}\n{"jsonrpc": "2.0"}\x1b[31m\u2028'

    async def buy(ask):
        assert (await ask.buy("once", text))["result"] == text

    async with model(mesh.buyer) as ask, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(buy, ask)
    async with model(mesh.buyer) as ask:
        await buy(ask)
        assert (await ask.buy("once", text, peer="any"))["result"] == text
        other = await ask.buy("once", "other", fails=True)
        assert other["code"] == "task_id_conflict" and "result" not in other
        assert (await ask("status", peer="seller", task_id="once"))["result"] == text
    assert (mesh.seller.runs()["mcp-once"], spent(mesh.buyer) - before) == (1, 25)


async def test_a_long_task_reports_progress_and_can_be_come_back_to(mesh):
    told = []

    async def progress(step, total, message):
        told.append(message)

    async with model(mesh.buyer) as ask:
        begun = await ask.buy(None, "sleep:600", wait_secs=0)
        key = {"peer": "seller", "task_id": begun["task_id"]}
        assert begun["state"] == "buying" and "`status`" in begun["next"]
        while (await ask("status", **key, wait_secs=1, progress=progress))["state"] != "running":
            pass
        assert told[-1].startswith(f"task {begun['task_id']}: ")
    async with model(mesh.buyer) as ask:
        await ask("cancel", **key)
        assert (await ask("status", **key, wait_secs=60))["state"] == "cancelled"
        assert (await ask.buy("fails", "fail", fails=True))["error"] == "asked to fail"
        await ask("cancel", peer="seller", task_id="fails", fails=True)
        unknown = await ask("status", peer="seller", task_id="none", fails=True)
        assert unknown["code"] == "no_such_order"


async def test_a_model_can_lower_its_limit_but_never_raise_it(mesh):
    before = spent(mesh.buyer)
    for cap, service, asked in (
        (None, "ruinous", 10**6),
        ("100", "costly", 900),
        ("100", "echo", 9),
    ):
        async with model(mesh.buyer, max_price=cap) as ask:
            answer = await ask.buy(f"cap-{service}", service=service, max_price=asked, fails=True)
            assert answer["state"] == "refused"
    assert spent(mesh.buyer) == before


async def test_caps_in_a_tokens_units_are_compared_only_with_their_like(mesh):
    async with model(mesh.buyer, max_price="0.25 USDC") as ask:
        assert (await ask.buy("units", max_price=25, fails=True))["code"] == "bad_request"
        assert "0.25 USDC" in (await ask.buy("units", max_price="10 usdc", fails=True))["error"]
        assert "0.1 USDC" in (await ask.buy("units", max_price="0.1 USDC", fails=True))["error"]


async def test_only_the_operator_approves_a_purchase(mesh):
    before = spent(mesh.buyer)
    async with model(mesh.buyer) as ask:
        for task_id, cap in (("yes", None), ("yes", 5000), ("no", None)):
            waiting = await ask.buy(task_id, service="dear", max_price=cap)
            assert (waiting["state"], waiting["amount"]) == ("awaiting_approval", "3000")
        post(mesh.buyer, "/v1/orders/deny", peer="seller", task_id="mcp-no")
        assert (await ask.buy("no", service="dear", fails=True))["state"] == "refused"
        assert spent(mesh.buyer) == before
        post(mesh.buyer, "/v1/orders/approve", peer="seller", task_id="mcp-yes")
        assert (await ask("status", peer="seller", task_id="yes", wait_secs=120))["result"] == "hi"
    assert spent(mesh.buyer) - before == 3000


@pytest.mark.parametrize("piece", [30_000, 40_000])
async def test_a_large_result_comes_in_pages_up_to_the_limit(mesh, monkeypatch, piece):
    monkeypatch.setattr(purchases, "PIECE_BYTES", piece)
    monkeypatch.setattr(purchases, "MAX_RESULT_BYTES", 80_000)
    async with model(mesh.buyer) as ask:
        first = await ask.buy("large", "big:80000")
        rest = await ask("status", peer="seller", task_id="large", offset=first["next_offset"])
        assert first["result"] + rest["result"] == "x" * 80_000 and "next_offset" not in rest
        over = await ask.buy("larger", "big:80001", fails=True)
        assert over["state"] == "completed" and "result" not in over and "over" in over["error"]


async def test_of_the_whole_route_table_a_model_reaches_only_a_customers_part(mesh, tmp_path):
    paths = get(mesh.buyer, "/v1/openapi.json")["paths"]
    table = {f"{method.upper()} {path}" for path, item in paths.items() for method in item}
    assert {
        "POST /v1/reload",
        "POST /v1/orders/approve",
        "POST /v1/market/deposit",
    } <= table - REACHABLE
    admin, reached = AsyncClient(tmp_path, allowed=server.ENDPOINTS), set()
    for route in table:
        method, path = route.split()
        with pytest.raises((PermissionError, server.Failure)) as caught:
            await admin.call(Endpoint(method, path, NoFields, bytes, ""))
        if caught.type is not PermissionError:
            reached.add(route)
    assert reached == REACHABLE == set(map(str, server.ENDPOINTS))


async def test_a_market_task_from_hire_to_payment(mesh, profiles):
    async with model(mesh.buyer, "shop") as shop, model(mesh.buyer, "Writer") as writer:
        before = int((await writer("market_balance"))["available"])
        hire = {"provider": "writer", "text": "A teapot", "price": 300, "key": "k1"}
        task = (await shop("market_hire", **hire))["id"]
        assert (await shop("market_hire", **hire))["id"] == task
        own = await shop("market_do", task=task, action="approve", fails=True)
        assert own["code"] == "not_allowed"
        assert task in [item["id"] for item in (await writer("market_inbox"))["items"]]
        await writer("market_do", task=task, action="approve", price="300")
        await writer("market_do", task=task, action="artifact", text="Short and stout")
        entry = (await shop("market_show", task=task))["thread"][-1]["number"]
        assert (await shop("market_artifact", task=task, entry=entry))["text"] == "Short and stout"
        done = await shop("market_do", task=task, action="accept")
        assert done["state"] == "TASK_STATE_COMPLETED"
        assert int((await writer("market_balance"))["available"]) == before + 300
        listing = (await shop("market_post", text="A kettle", price=5))["id"]
        assert [
            item["id"] for item in (await writer("market_search", query="kettle"))["items"]
        ] == [listing]
        await writer("market_apply", listing=listing, text="Gladly")
        assert (await shop("market_unlist", listing=listing))["state"] != "open"


async def test_a_model_is_never_the_operator_nor_another_profile(mesh, profiles):
    def do(actor, action, **more):
        post(mesh.buyer, "/v1/market/do", task=task, action=action, **{"as": actor}, **more)

    hire = {"as": "treasury", "provider": "writer", "text": "x", "price": "10"}
    task = post(mesh.buyer, "/v1/market/hire", **hire)["id"]
    do("writer", "approve")
    do("writer", "dispute", text="why")
    values = {"task": task, "entry": 1, "action": "message", "price": "1", "rating": 5}
    for named, actor in (((), None), (("shop",), "treasury"), (("shop", "writer"), None)):
        async with model(mesh.buyer, *named) as ask:
            for tool in (await ask.client.list_tools()).tools:
                public = ["market_info", "market_providers"]
                public += [] if named else ["market_search", "market_listing"]
                if tool.name.startswith("market_") and tool.name not in public:
                    given = {
                        name: values.get(name, "x")
                        for name in tool.input_schema.get("required", ())
                    }
                    answer = await ask(tool.name, **given, **{"as": actor}, fails=True)
                    assert answer["code"] == "forbidden", tool.name
    async with model(mesh.buyer, "writer") as ask:
        for more in ({"action": "rule"}, {"action": "RULE"}, {"ruling": "provider"}, {"at": "bob"}):
            given = {"task": task, "action": "message", "text": "mine"} | more
            assert (await ask("market_do", **given, fails=True))["code"] == "bad_request"
    async with model(mesh.buyer, "shop") as ask:
        assert (await ask("market_show", task=task, fails=True))["code"] == "no_such_task"


async def test_without_a_daemon_a_purchase_is_not_called_refused(daemons):
    async with model(daemons("stopped")) as ask:
        answer = await ask.buy("t", fails=True)
    assert (answer["state"], answer["code"], answer["task_id"]) == ("unknown", "no_daemon", "mcp-t")


def test_a_line_over_the_limit_is_dropped_whole():
    stdin = io.BytesIO(b"x" * (2 * server.MAX_LINE_BYTES + 5) + b"\nnext\n")
    assert [server._read_line(stdin) for _ in range(3)] == [b"{", b"next\n", b""]


def test_a_missing_sdk_is_named():
    script = (
        "import sys; sys.modules['mcp'] = None; from tallynode.node.cli.main import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "mcp"], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, b"'.[mcp]'" in done.stderr) == (1, b"", True)


async def test_arguments_are_understood_as_models_write_them(mesh):
    async with model(mesh.buyer) as call:
        for number, wait in enumerate(("120", 120.0, " 120.0")):
            bought = await call.buy(f"loose-{number}", wait_secs=wait, max_price=25.0)
            assert bought["result"] == "hi"
        unnamed = [(await call.buy("", prompt=42, max_price=""))["task_id"] for _ in range(2)]
        assert len(set(unnamed)) == 2
        assert (await call("status", peer="seller", task_id=unnamed[0], offset="1"))[
            "result"
        ] == "2"
        found = await call("find", service="", words="says back")
        assert [offer["service_id"] for offer in found["offers"]] == ["echo"]
        for wrong in ({"wait_secs": "soon"}, {"wait_secs": 0.5}, {"max_price": 1e30}):
            assert (await call.buy("loose", fails=True, **wrong))["code"] == "bad_request"
