"""[organisation], with files that Net's own command line has written."""

import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tests.support.daemon import service
from tests.support.external import require_sandbox
from tests.support.organisation import NetOrganisation
from tests.support.x402_web import with_paywall


@pytest.fixture
def organisation(tmp_path):
    return NetOrganisation(tmp_path / "organisation")


def read(daemon, **keys):
    daemon.organisation = {"authority": "authority", **keys}
    daemon.write_config()
    return load(daemon.config).organisation.authority


def test_revocations_come_from_the_authority_and_from_bundles(daemons, organisation):
    node, other = daemons("node"), daemons("other")
    organisation.adopt(node, floors=organisation.floor(other, 3))
    grant = organisation.grant(node)
    bundles = [organisation.floor(other, 2), organisation.revoke_grant(grant)]
    authority = read(node, dispatcher_grant=grant, revocations=bundles)
    assert authority.revocations.floors == {bytes.fromhex(other.entity_id): 3}
    assert authority.revocations.grant_ids == {authority.grant.id}


def test_each_mistake_is_named(daemons, organisation, tmp_path):
    node, other = daemons("node"), daemons("other")
    cert, _ = organisation.adopt(node), organisation.adopt(other)
    narrow = organisation.grant(node, ("--capability", "nrpc:net.a2a.task"))
    foreign = NetOrganisation(tmp_path / "foreign").floor(other)
    for keys, cause in (
        ({"authority": "."}, "a directory of its own"),
        ({"authority": "missing"}, "owner-membership.json' cannot be read"),
        ({"authority": "../other/authority"}, f"this node is {node.entity_id}"),
        ({"dispatcher_grant": organisation.grant(other)}, "for another node"),
        ({"dispatcher_grant": narrow}, "--any-capability"),
        ({"dispatcher_grant": cert}, "cannot be used"),
        ({"revocations": [foreign]}, "not from this node's organisation"),
        ({"revocations": foreign}, "must be a list"),
        ({"sell_to": "all"}, "members"),
    ):
        with pytest.raises(ConfigError, match=cause):
            read(node, **keys)


def test_a_task_cannot_read_the_audience_key_and_doctor_sees_a_revocation(daemons, organisation):
    require_sandbox()
    node = daemons("node")
    script = "cd authority && test -e owner-audience.key && ! cat owner-audience.key && echo denied"
    node.services = [service("peek", command=["/bin/sh", "-c", script])]
    buyer = organisation.add_daemon(daemons("buyer"))
    buyer.peers = [organisation.add_daemon(node).start().as_peer()]
    assert buyer.start().cli("buy", "node", "peek", "hi").stdout.strip() == b"denied"
    assert b"sells to members, has heard 1 other member" in buyer.cli("status").stdout
    buyer.organisation["revocations"] = [organisation.floor(buyer)]
    buyer.reload()
    assert b"the membership certificate has been revoked" in buyer.cli("doctor").stdout


def test_a_node_that_sells_only_to_members_sells_nothing_at_a_paywall(daemons, organisation):
    node = with_paywall(daemons("node", [service("echo", 100)]))
    organisation.adopt(node)
    with pytest.raises(ConfigError, match=r"paywall\.services.*only to the members"):
        read(node)
    assert read(node, sell_to="anyone")
