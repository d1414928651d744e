"""Nobody agrees to a price that the other party has changed without stating that price."""

import os
import subprocess

import pytest

from tallynode.client.failure import Failure
from tests.support.daemon import TALLYNODE

CLIENT, PROVIDER = {"as": "client"}, {"as": "provider"}


def do(api, task, actor, action, **fields):
    return api.post("/v1/market/do", task=task, action=action, **actor, **fields)


@pytest.fixture
def raised(api):
    """A hire at 300 whose provider has asked for 900."""
    hired = api.host.post("/v1/market/hire", provider="provider", text="x", price="300", **CLIENT)
    return do(api.host, hired["id"], PROVIDER, "negotiate", price="900")["id"]


def test_an_approval_is_refused_until_it_states_the_new_price(pair, api, cli, raised):
    held = api.host.get("/v1/market/balance", **CLIENT)["held"]
    for client, at in ((api.host, {}), (api.guest, {"at": "host"})):
        for stated in ({}, {"version": 2}, {"price": "300"}):
            with pytest.raises(Failure, match="900"):
                do(client, raised, CLIENT, "approve", **at, **stated)
    refused = cli(pair.host, "do", raised, "approve", "--as", "client")
    assert refused.status == 1 and "[price_changed]" in refused.err and "--price 900" in refused.err
    assert api.host.get("/v1/market/balance", **CLIENT)["held"] == held

    hint = cli(pair.host, "show", raised, "--as", "client").out.decode().splitlines()[-1]
    assert "--price=900" in hint
    assert cli(pair.host, *hint.partition(" market ")[2].split()).status == 0
    assert int(api.host.get("/v1/market/balance", **CLIENT)["held"]) == int(held) + 900


def test_an_applicants_own_price_is_a_change_and_the_clients_is_not(api):
    listing = api.host.post("/v1/market/post", text="x", price="200", **CLIENT)["id"]
    task = api.host.post("/v1/market/apply", listing=listing, text="x", price="900", **PROVIDER)
    with pytest.raises(Failure, match="900"):
        do(api.host, task["id"], CLIENT, "approve")
    do(api.host, task["id"], CLIENT, "negotiate", price="5")
    with pytest.raises(Failure, match="price to 5"):
        do(api.host, task["id"], PROVIDER, "approve")
    do(api.host, task["id"], PROVIDER, "approve", price="5")
    assert do(api.host, task["id"], CLIENT, "approve")["state"] == "TASK_STATE_WORKING"


@pytest.mark.parametrize(("typed", "state"), [(b"\n", "SUBMITTED"), (b"y\n", "WORKING")])
def test_a_terminal_is_asked(pair, api, raised, typed, state):
    command = [TALLYNODE, "--config", pair.guest.config, "market", "do", raised, "approve"]
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, typed)
        streams = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
        done = subprocess.run([*command, "--as=client", "--at=host"], **streams, timeout=60)
        assert b"changed to 900. Approve it?" in os.read(keyboard, 4096)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert done.returncode == (state == "SUBMITTED")
    assert api.host.get("/v1/market/show", task=raised)["state"] == f"TASK_STATE_{state}"
