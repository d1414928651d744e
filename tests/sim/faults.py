"""The faults of one seed. Each seed has only some kinds, so that no kind drowns the others."""

import math

import trio
from attrs import evolve

from tallynode.config.model import Price, SpendLimit
from tallynode.journal.errors import JournalLocked
from tallynode.node.daemon import own_journal

# The chance at each opportunity, in a seed that has this kind of fault.
_CHANCES = {
    "crash before a sync": 0.025,
    "crash after a sync": 0.025,
    "crash before a reply": 0.015,
    "crash after a reply": 0.015,
    "crash at launch": 0.15,
    "crash before moving money": 0.15,
    "crash after moving money": 0.15,
    "write lost": 0.06,
    "write lands yet fails": 0.08,
    "disk slow": 0.1,
    "settler slow": 0.2,
    "settler declines": 0.25,
    "settler undecided": 0.2,
    "preflight slow": 0.2,
    "preflight silent": 0.2,
    "preflight refuses": 0.25,
    "worker loads slowly": 0.4,
    "worker is broken": 0.6,
    "worker is missing": 0.3,
    "worker crashes": 0.25,
}
_SECOND = 10**9


def chances(rng):
    share = rng.choice((0.15, 0.3, 0.5))
    return {name: chance for name, chance in _CHANCES.items() if rng.random() < share}


def degrade_network(sim):
    rng, network = sim.rng, sim.network
    network.loss = rng.choice((0, 0, 0.03, 0.2))
    network.duplication = rng.choice((0, 0, 0.15))
    network.delay = 0.001, rng.choice((0.001, 0.001, 0.02, 0.3))
    for name, present in (
        ("loss", network.loss),
        ("duplication", network.duplication),
        ("reordering", network.delay[1] > network.delay[0]),
    ):
        if present:
            sim.note(None, "fault", name)


def stop_faults(sim):
    sim.faults_enabled = False
    sim.network.loss = sim.network.duplication = 0
    sim.network.delay = 0.001, 0.001
    sim.network.heal()
    for host in sim.hosts.values():
        host.skew_ns = host.disk_full_until = 0


async def crash(sim, host):
    host.crash("at any moment")


async def stop(sim, host):
    hurry_after_secs = sim.rng.choice((math.inf, math.inf, 0.1))
    await host.do("stop", lambda node: host.stop(node, hurry_after_secs))


async def kill_worker(sim, host):
    if host.node is not None:
        host.node.world.launcher.spawner.kill_one()


async def _partition(sim, host):
    other = sim.rng.choice([candidate for candidate in sim.hosts.values() if candidate is not host])
    sim.note(host, "fault", "partition", f"from {other.name}")
    sim.network.partition(host.address, other.address)
    await trio.sleep(sim.rng.uniform(0.2, 5))
    sim.network.heal()


async def _fill_disk(sim, host):
    sim.note(host, "fault", "disk full")
    host.disk_full_until = trio.current_time() + sim.rng.uniform(0.1, 2)


def _jump(sim, host, whose):
    seconds = sim.rng.choice((-86_400, -70, -4, -2, 2, 4, 20, 70, 400, 86_400))
    sim.note(host, "fault", f"{whose} {'ahead' if seconds > 0 else 'back'}", f"{seconds} s")
    return seconds * _SECOND


async def _jump_one_clock(sim, host):
    host.skew_ns = _jump(sim, host, "one clock")
    await trio.sleep(sim.rng.uniform(0.3, 3))
    host.skew_ns = 0


async def jump_all_clocks(sim, host):
    sim.move_clocks(_jump(sim, None, "all clocks"))


async def reload(sim, host):
    rng, config = sim.rng, host.config
    services = list(config.services)
    index = rng.randrange(len(services))
    price = rng.choice((None, *(Price("mock:net", "musd", n) for n in (101, 1009, 2503))))
    change = rng.choice(("price", "revision added", "revision replaced", "spend limit"))
    renewed = evolve(services[index], revision=f"r{rng.randrange(2, 10**6)}", price=price)
    if change == "price":
        services[index] = evolve(services[index], price=price)
    elif change == "revision added":
        services.append(renewed)
    elif change == "revision replaced":
        services[index] = renewed
    else:
        config = evolve(config, spend=(sim.prepaying.limit(host.name, spend_limit(rng)),))
    sim.note(host, "reload", change, services[index].id)
    host.configure(evolve(config, services=tuple(services)))


async def _start_second_daemon(sim, host):
    if host.node is not None:
        try:
            with own_journal(host.config, None):
                sim.fail("Owned", f"a second daemon opened the journal of {host.name}")
        except JournalLocked:
            sim.note(host, "fault", "second daemon")


def spend_limit(rng):
    per_task, per_day = rng.choice(
        ((5000, 10**6),) * 3 + ((5000, 2600), (5000, 1200), (1100, 3000))
    )
    return SpendLimit("mock:net", "musd", per_task, per_day)


_EVENTS = (
    *(crash, _partition, jump_all_clocks, reload, stop) * 2,
    *(kill_worker, _fill_disk, _jump_one_clock, _start_second_daemon),
)


async def inject_one(sim):
    hosts = list(sim.hosts.values())
    await sim.rng.choice(_EVENTS)(sim, sim.rng.choice([hosts[0], *hosts]))


async def outage(sim, until):
    """Something stays broken for longer than anyone waits for it."""
    first, *others = sim.hosts.values()
    if sim.rng.random() < 0.6:
        sim.note(first, "fault", "long partition")
        while trio.current_time() < until:  # The end of a short partition heals this one too.
            for other in others:
                sim.network.partition(first.address, other.address)
            await trio.sleep(1)
    else:
        sim.note(first, "fault", "disk long full")
        first.disk_full_until = until
