"""The operator's less common buttons, pressed over plain HTTP."""

import re

from tests.support.console import Console, request
from tests.support.daemon import eventually, service
from tests.support.netnode import get, post


def sign_in(daemon):
    return Console(post(daemon, "/v1/console/login")["url"])


def press(console, act, task_id, **fields):
    """Wait until the page of a sale or a purchase offers a button, and press that button."""
    path = f"/{act.partition(':')[0]}s"
    pattern = f'id="entry-([^"]+-{task_id.encode().hex()})"'
    entry = eventually(lambda: re.search(pattern, console.get(path).body.decode()))[1]
    eventually(lambda: act in console.get(f"{path}/{entry}").values("act"))
    page = console.post(f"{path}/{entry}", act=act, entry=entry, **fields)
    assert page.status == 303, page.refusal


def order(task_id, prompt="sleep:600"):
    return {"peer": "seller", "service": "work", "prompt": prompt, "task_id": task_id}


def test_the_buttons_for_interrupted_work_and_for_an_unpaid_purchase(daemons):
    seller = daemons("seller", [service("work", 25)]).with_console()
    seller.market = {"agents": [{"profile": "bot", "service": "work"}]}
    buyer = daemons("buyer").with_console()
    buyer.peers = [seller.as_peer()]
    post(seller.start(), "/v1/market/add_profile", name="ann")
    post(seller, "/v1/market/deposit", name="ann", amount="25")
    hire = {"as": "ann", "provider": "bot", "text": "sleep:600", "price": "25"}
    post(seller, "/v1/market/hire", **hire)
    [run] = eventually(seller.runs)
    buyer.start()
    for task_id in ("failed", "closed"):
        post(buyer, "/v1/buy", **order(task_id), wait=False)
    eventually(lambda: len(seller.runs()) == 3)
    seller.kill()
    selling, buying = sign_in(seller.start()), sign_in(buyer)

    def state(task_id):
        return get(buyer, "/v1/orders/show", peer="seller", task_id=task_id)["state"]

    press(selling, "sale:deliver", run, text="The summary")
    assert "accept" in selling.buttons(run, "ann")
    press(buying, "purchase:close", "closed")
    assert state("closed") == "closed"
    eventually(lambda: state("failed") == "interrupted")
    press(buying, "purchase:retry", "failed")
    press(selling, "sale:fail", "failed", text="The disk was lost.")
    sale = get(seller, "/v1/tasks/show", owner=str(buyer.node_id), task_id="failed")
    assert (sale["state"], sale["payment"]) == ("failed", "settled")

    post(buyer, "/v1/orders/prepare", **order("unpaid"))
    press(buying, "purchase:withdraw", "unpaid")
    assert state("unpaid") != "prepared" and not seller.runs()["unpaid"]


def test_a_run_for_a_peers_market_shows_its_price_and_links_to_its_hire(daemons):
    host, member = daemons("host"), daemons("member", [service("echo")]).with_console()
    host.market, member.peers = {}, [host.as_peer()]
    member.remote_agents = [{"at": "host", "profile": "bot", "service": "echo"}]
    post(host.start(), "/v1/market/add_profile", name="ann")
    post(host, "/v1/market/deposit", name="ann", amount="2500")
    console = sign_in(member.start())
    eventually(lambda: len(get(host, "/v1/market/profiles")["items"]) == 2)
    hire = {"as": "ann", "provider": "bot", "text": "sleep:600", "price": "2500"}
    post(host, "/v1/market/hire", **hire)
    eventually(member.runs)
    sales = console.get("/sales")
    assert "2,500" in sales.text
    links = [attrs.get("href", "") for _, attrs in sales.tags]
    [link] = [link for link in links if "/tasks/" in link]
    page = request(console.host, "GET", link, None, {"Cookie": console.cookie})
    assert page.status == 200 and "sleep:600" in page.text and "2,500" in page.text
