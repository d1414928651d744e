"""Meshes that have an owner, made of whole nodes on the in-memory network."""

import trio
from attrs import evolve

from tallynode.config.keys import read_mesh_key, write_mesh_key
from tallynode.config.roster_file import write_state
from tallynode.wire.members import state as rules
from tallynode.wire.members.joining import Joiner, Ticket, Welcome
from tests.support.memory import service
from tests.support.trading import TradingHost

PRICE = 25


class MemberHost(TradingHost):
    """A host that reads its mesh key from its directory at each start, as a daemon does."""

    async def start(self):
        self.config = evolve(self.config, psk=read_mesh_key(self.directory))
        return await super().start()

    @property
    def key(self):
        return self.node.membership.state.key

    def issue_ticket(self, expires_in=60):
        expires_at = self.now_ns() // 10**9 + expires_in
        return Ticket.issue(self.identity, self.key, self.cluster.rng.randbytes(16), expires_at)

    async def redeem(self, inviter, ticket):
        """Do what `join` does with a ticket. Return the inviter's answer, or None for silence."""
        random = self.cluster.rng.randbytes
        inviter_key = inviter.identity.noise_public
        joiner = Joiner(self.identity, self.name, ticket, inviter_key, random(32), random(24))
        endpoint = self.cluster.network.endpoint((self.address[0], 1))
        for _ in range(20):
            endpoint.send(joiner.request, inviter.address)
            with trio.move_on_after(0.5):
                answer = joiner.read_reply((await endpoint.receive())[0])
                if isinstance(answer, Welcome):
                    write_state(self.directory, rules.MemberState(answer.key, answer.owner))
                    write_mesh_key(self.directory, answer.key)
                return answer
        return None

    async def reaches(self, other, timeout=5):
        return (await self.node.mesh.ping(other.node_id, 1, timeout)).failed_at is None


def new_host(cluster, name, dials=(), key=None):
    """Make a host that sells `paid`. With `key`, the host is given the mesh key by hand."""
    host = cluster.host(name, [service("paid", PRICE)], dials, kind=MemberHost)
    if key is not None:
        write_mesh_key(host.directory, key)
    return host


async def start_owner(cluster):
    owner = new_host(cluster, "owner")
    state = rules.new_mesh(owner.identity, cluster.rng.randbytes(32), owner.now_ns())
    write_state(owner.directory, state)
    write_mesh_key(owner.directory, state.key)
    return await owner.start()


async def start_member(owner, name, dials=None):
    """Admit a new host with a ticket, and start it. It dials the owner unless `dials` is given."""
    host = new_host(owner.cluster, name, [owner] if dials is None else dials)
    assert (await host.redeem(owner, owner.issue_ticket())).is_member
    return await host.start()
