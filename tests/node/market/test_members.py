"""Unread marks, agreed deadlines, files, and the agents of members, on nodes in memory."""

from types import SimpleNamespace

import pytest
import trio
from attrs import evolve

from tallynode.config.model import Agent, MarketSettings, RemoteAgent
from tallynode.journal import artifacts
from tallynode.journal.writer import offline_transaction
from tallynode.node.market import operations as op
from tallynode.node.recovery import offline
from tallynode.node.recovery.audit import audit
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import File
from tests.support.memory import open_cluster, run_seeded, service
from tests.support.organisation import MemoryOrganisation

SETTINGS = MarketSettings(file_retention_secs=10**6)


class Market(SimpleNamespace):
    """A market's `host`, where ann and bob are local profiles, and a `member`."""

    async def ask(self, operation, node=None, **fields):
        at = None if node is None else self.host.node_id
        return await (node or self.host).node.markets.perform(
            at, operation, operation.params(**fields)
        )

    async def hire(self, provider="bob", text="work", price="10", **fields):
        hired = await self.ask(
            op.HIRE, actor="ann", provider=provider, text=text, price=price, **fields
        )
        return hired.id

    async def do(self, actor, task, action, **fields):
        return await self.ask(op.DO, actor=actor, task=task, action=action, **fields)

    async def inbox(self, name):
        return [(task.id, task.unread) for task in (await self.ask(op.INBOX, actor=name)).items]

    async def actions(self, task, after_secs=5):
        await trio.sleep(after_secs)
        return [entry.action for entry in (await self.ask(op.SHOW, task=task)).thread][1:]

    async def with_agent(self, *apply_to, **keys):
        agent = RemoteAgent(self.host.node_id, "bot", "work", apply_to)
        work = service("work", 10, description="Does work.", **keys)
        self.member.configure(services=(work,), remote_agents=(agent,))
        await trio.sleep(10)


def market_test(test):
    async def main(directory):
        async with open_cluster(directory) as cluster:
            host = await cluster.host("m", [service("work", 10)], market=SETTINGS).start()
            market = Market(host=host, member=await cluster.host("g", dials=[host]).start())
            for name in ("ann", "bob"):
                await market.ask(op.ADD_PROFILE, name=name)
            await market.ask(op.DEPOSIT, name="ann", amount="100")
            await trio.sleep(3)
            await test(market)
            for node in cluster.hosts:
                assert node.node.journal.read(audit).problems == []
                assert set(node.runs().values()) <= {1}

    return lambda tmp_path: run_seeded(lambda: main(tmp_path), 0)


async def upload(node, data, name="a.bin"):
    return File("blob:" + await node.node.artifact_store.keep(data), name)


@market_test
async def test_entries_are_unread_until_seen_and_lists_go_by_last_change(market):
    first, second = await market.hire(), await market.hire()
    for task in (first, second):
        await market.do("bob", task, "approve")
    assert await market.inbox("ann") == [(second, 1), (first, 1)]
    await market.do("bob", first, "artifact", text="draft")
    assert await market.inbox("ann") == [(first, 2), (second, 1)]
    await market.ask(op.SHOW, actor="ann", task=first, peek=True)
    await market.ask(op.SHOW, task=first)
    assert (await market.ask(op.SHOW, actor="ann", task=first)).unread == 2
    await market.host.restart()
    assert await market.inbox("ann") == [(second, 1)]

    await market.do("bob", first, "message", text="Wait!")
    assert (await market.do("ann", first, "accept")).unread, "acting does not show a message"
    await market.do("ann", second, "cancel")
    assert [task for task, _ in await market.inbox("ann")] == [first]
    assert await market.inbox("bob") == [(second, 1), (first, 1)]


@market_test
async def test_a_rejected_applicant_is_told_at_a_peers_market(market):
    await market.ask(op.ADD_PROFILE, market.member, name="far")
    listing = (await market.ask(op.POST, actor="ann", text="work", price="10")).id
    await market.ask(op.APPLY, market.member, actor="far", listing=listing, text="Pick me")
    won = await market.ask(op.APPLY, actor="bob", listing=listing, text="")
    applications = (await market.ask(op.TASKS, actor="ann", listing=listing)).items
    assert [task.pitch for task in applications] == ["", "Pick me"]
    assert await market.member.node.markets.attention() == []
    await market.do("ann", won.id, "approve")
    assert await market.inbox("ann") == []
    await market.member.restart()
    await trio.sleep(5)
    [size] = await market.member.node.markets.attention()
    assert (size.at, size.profile, size.inbox, size.unread) == ("m", "far", 1, 1)


@market_test
async def test_a_changed_deadline_is_agreed_like_a_changed_price(market):
    task = await market.hire(work_secs=60)
    assert (await market.do("bob", task, "negotiate", work_secs=600)).price == "10"
    await market.do("bob", task, "negotiate", price="11")
    for fields, code in (({}, "deadline_changed"), ({"work_secs": 60}, "stale")):
        with pytest.raises(Refused) as refused:
            await market.do("ann", task, "approve", price="11", **fields)
        assert refused.value.code == code
    await market.do("ann", task, "approve", price="11", work_secs=600)
    with pytest.raises(Refused, match="no artifact needs a text"):
        await market.do("bob", task, "deliver", text=" ")
    market.host.clock_offset_ns += 590 * 10**9
    assert (await market.actions(task))[-1] == "approve"
    assert (await market.actions(task, 6))[-1] == "overdue"
    assert await market.inbox("bob") == [(task, 2)]
    await market.do("bob", task, "artifact", text="late")
    with pytest.raises(Refused, match="must be reviewed"):
        await market.do("ann", task, "cancel")


@market_test
async def test_a_file_name_may_have_any_space_or_joiner(market):
    await market.do("bob", task := await market.hire(), "approve")
    for name in ("Shot 9.41\u202fAM.png", "報告\u3000書.txt", "shelf\u200cful.txt", "x" * 255):
        done = await market.do("bob", task, "artifact", name=name, data=b"x")
        assert (await market.ask(op.FETCH, task=task, entry=done.version)).name == name
    for name, cause in (
        ("a\n", "U.000A"),
        ("a\u202egpj.exe", "U.202E"),
        ("a/b", "slash"),
        (".a", "dot"),
    ):
        with pytest.raises(Refused, match=cause):
            await market.do("bob", task, "artifact", name=name, data=b"x")


@market_test
async def test_a_file_is_its_senders_own_and_outlasts_its_task_for_a_time(market):
    await market.ask(op.ADD_PROFILE, market.member, name="far")
    task, data = await market.hire("far"), bytes(range(256)) * 2100
    await market.do("far", task, "approve")
    hosts_own = await upload(market.host, b"the host's secret")
    deliver = {"actor": "far", "task": task, "action": "deliver"}
    with pytest.raises(Refused, match="has not been uploaded"):
        owner = market.host.node.market.store.read(lambda context: context.profile("far").owner)
        params = op.DO.params(**deliver, files=(hosts_own,))
        await market.host.node.market.store.perform(op.DO, params, owner, None, owner)
    await market.ask(op.DO, market.member, **deliver, files=(await upload(market.member, data),))
    piece = {"task": task, "entry": 3, "offset": 500_000, "length": 100_000}

    async def after(secs):
        market.host.clock_offset_ns += secs * 10**9
        await trio.sleep(10)
        return (await market.ask(op.FETCH, actor="ann", **piece)).data

    with pytest.raises(Refused, match="give `offset`"):
        await market.ask(op.FETCH, task=task, entry=3)
    assert await after(10**7) == data[500_000:]
    await market.do("ann", task, "accept")
    assert await after(900_000) == data[500_000:]
    [backed_up] = market.host.node.market.store.read(
        lambda context: artifacts.worth_keeping(context.db, context.now)
    )
    assert backed_up.size == len(data)
    with pytest.raises(Refused, match="has been removed"):
        await after(200_000)
    assert market.host.node.journal.read(artifacts.everything) == []


@market_test
async def test_agents_take_files_and_deliver_large_results(market):
    market.host.configure(market=evolve(SETTINGS, agents=(Agent("near", "work"),)))
    await market.with_agent()
    for name, node in (("near", market.host), ("bot", market.member)):
        files = (await upload(market.host, name.encode() * 1000, "input.txt"),)
        task = await market.hire(name, "big:600000", files=files)
        assert await market.actions(task) == ["message", "approve", "artifact", "deliver"]
        [attachment] = node.launcher.jobs[-1].attachments
        assert (attachment.ref, attachment.name) == (files[0].ref, "input.txt")
        tail = await market.ask(op.FETCH, task=task, entry=4, offset=599_998)
        assert (tail.size, tail.data) == (600_000, b"xx")
        entry = await market.ask(op.PROVIDER, name=name)
        assert (entry.service, entry.price) == ("work", "10")
    market.host.configure(market=SETTINGS)
    await trio.sleep(1)
    assert (await market.ask(op.PROVIDER, name="near")).service is None


@market_test
async def test_a_members_agent_counters_declines_and_runs_once(market):
    await market.with_agent(max_in_flight=1)
    slow = await market.hire("bot", "sleep:999")
    assert await market.actions(slow) == ["approve"]
    failing, cheap = await market.hire("bot", "fail"), await market.hire("bot", "hello", "1")
    assert await market.actions(await market.hire("bot", "x" * 2000)) == ["reject"]
    assert (await market.actions(failing), await market.actions(cheap)) == ([], ["negotiate"])
    await market.do("ann", slow, "cancel")
    assert await market.actions(failing, 10) == ["approve", "cancel"]
    await market.do("ann", cheap, "approve", price="10")
    assert (await market.actions(cheap))[-2:] == ["artifact", "deliver"]
    await market.do("ann", cheap, "continue")
    assert (await market.actions(cheap))[-2:] == ["continue", "deliver"]
    await market.do("ann", cheap, "accept")
    await trio.sleep(3)
    assert (await market.ask(op.BALANCE, actor="ann")).available == "90"
    assert await market.inbox("bot") == []


@market_test
async def test_a_members_agent_applies_once_to_the_listings_that_match(market):
    await market.with_agent("transl contract", "合同")
    listings = [
        (await market.ask(op.POST, actor="ann", text=text, price=price)).id
        for text, price in (("Translate a contract", "20"), ("中文合同", "1"), ("Translate", "20"))
    ]
    await trio.sleep(10)
    applications = {t.listing: t for t in (await market.ask(op.TASKS, actor="bot")).items}
    assert [applications[key].price for key in listings if key in applications] == ["20", "10"]
    await market.do("ann", applications[listings[1]].id, "reject")
    await market.do("ann", won := applications[listings[0]].id, "approve")
    assert await market.actions(won) == ["approve", "artifact", "deliver"]
    await market.member.restart()
    await trio.sleep(20)
    assert len((await market.ask(op.TASKS, actor="bot")).items) == 2


@market_test
async def test_a_members_crash_or_restore_never_runs_a_hire_twice(market):
    await market.with_agent()
    endings = set()
    for step in range(8):
        task = await market.hire("bot", "sleep:0.5")
        await trio.sleep(step * 0.35)
        await market.member.restart()
        endings.add((await market.actions(task, 12))[-1])
    assert endings == {"deliver", "cancel"}

    await market.member.crash()  # A backup from now lacks the run of the next hire.
    await market.do("bot", task := await market.hire("bot"), "approve")
    with offline_transaction(market.member.directory / "journal.db") as db:
        offline.quarantine(db, market.member.now_ns())
    await market.member.start()
    assert await market.actions(task, 12) == ["approve", "cancel"]


@market_test
async def test_an_agent_of_an_organisation_works_only_at_a_members_market(market):
    ours = MemoryOrganisation()
    market.member.configure(organisation=ours.settings(market.member.identity))
    await market.with_agent()
    assert await market.actions(await market.hire("bot"), 15) == ["reject"]
    market.host.configure(organisation=ours.settings(market.host.identity))
    await trio.sleep(5)
    assert "deliver" in await market.actions(await market.hire("bot"))
