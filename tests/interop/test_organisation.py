"""Real daemons and real Net nodes in an organisation that Net's own command line has made."""

import pytest

from tests.support.daemon import eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.net_process import NetError
from tests.support.netnode import NetBuyer, completed, counters, get, link, post, spent
from tests.support.organisation import NetOrganisation

NET = NET_VERSIONS[-1]
DENIED = "0x0009"


@pytest.fixture
def organisation(tmp_path):
    return NetOrganisation(tmp_path / "organisation")


def wait_for_private_announcement(buyer):
    """Net makes no signed call to a provider until it has that provider's private announcement."""

    def can_describe():
        try:
            return buyer("describe")
        except NetError:
            return False

    eventually(can_describe)


def refusal_of(daemon, seller, task_id):
    order = daemon.json("buy", seller.name, "paid", "hi", "--task-id", task_id, exits=1)
    return str(order)


@pytest.mark.behaviour(27)
def test_net_buys_from_us_until_it_is_revoked_and_a_stranger_never_does(rig, organisation, release):
    member, stranger = organisation.add_net(rig.net(release, "member")), rig.net(release, "other")
    # `allow` demands a proof of identity, which a stock Net node gives only in an organisation.
    seller = rig.daemon([service("paid", 25, allow=[str(member.node_id)]), service("free")])
    organisation.add_daemon(seller)
    for net in (member, stranger):
        link(seller, net)
    buyer = NetBuyer(member, seller)
    wait_for_private_announcement(buyer)
    assert buyer.buy("bought") == completed("hi")
    assert seller.node_id in stranger("find", tags=["nrpc:net.payments.quote.v1"])
    assert seller.node_id not in stranger("find", tags=["nrpc:net.a2a.task"])

    outsider = NetBuyer(stranger, seller)
    assert outsider("prepare", service="paid", prompt="hi")["status"] != "ok"
    for name in ("describe", "prepare", "task", "status", "cancel"):
        assert DENIED in outsider.raw(f"net.a2a.{name}", b"{}")["error"]

    reserved = buyer.prepare("reserved")
    seller.organisation["revocations"] = [organisation.floor(member)]
    seller.reload()
    assert member("purchase", prepared=reserved)["status"] != "paid"
    assert buyer("prepare", service="paid", prompt="hi")["status"] != "ok"
    assert "the membership certificate has been revoked" in seller.log()
    assert seller.runs() == {"bought": 1}
    assert get(seller, "/v1/status")["earnings"][0]["total"] == "25"


def test_we_buy_from_net_unless_we_are_revoked_or_a_stranger(rig, organisation):
    member, revoked = (organisation.add_daemon(rig.daemon(name=name)) for name in ("in", "out"))
    stranger = rig.daemon(name="other")
    seller = organisation.add_net(rig.net(NET), floors=organisation.floor(revoked))
    seller("start")
    seller("serve", services={"paid": {"price": 25}})
    for daemon in (member, revoked, stranger):
        link(daemon, seller, "we dial a started Net")

    order = member.json("buy", seller.name, "paid", "hi")
    assert (order["state"], order["result_ref"], spent(member)) == ("completed", "hi", 25)
    assert "may be revoked" in refusal_of(revoked, seller, "t")
    assert "has no [organisation]" in refusal_of(stranger, seller, "t")
    assert (spent(revoked), spent(stranger), len(seller("billing"))) == (0, 0, 1)

    eventually(lambda: get(member, "/v1/status")["organisation"]["members_heard"] == 2)
    member.organisation["buy_from"] = "members"
    member.reload()
    assert member.json("buy", "any", "paid", "hi")["state"] == "completed"
    member.organisation["revocations"] = [organisation.floor(seller)]
    member.reload()
    assert "has revoked this provider" in refusal_of(member, seller, "t")
    assert (spent(member), len(seller("billing"))) == (50, 2)


def test_members_find_each_other_through_a_node_that_is_no_member(rig, organisation):
    relay = rig.daemon(name="relay").start()
    ours = organisation.add_daemon(rig.daemon([service("paid", 25)]))
    theirs = organisation.add_net(rig.net(NET))
    link(relay, theirs)
    theirs("serve", services={"paid": {"price": 25}})
    ours.peers = [relay.as_peer(), theirs.as_caller() | {"noise_public_key": theirs.public_key}]
    ours.start()
    eventually(lambda: get(ours, "/v1/status")["organisation"]["members_heard"] == 1)
    assert post(ours, "/v1/buy", peer="net", service="paid", prompt="hi")["state"] == "completed"
    buyer = NetBuyer(theirs, ours)
    wait_for_private_announcement(buyer)
    assert buyer.buy("t") == completed("hi")
    assert get(relay, "/v1/find", service="paid")["items"] == []
    assert "dropped_bad_announcement" not in counters(relay)
