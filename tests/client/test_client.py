"""`tallynode.client`, as a program that buys uses it."""

import itertools
import json
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from tallynode.client import AsyncClient, Client, Failure, TaskFailed
from tallynode.node.requester.driver import SILENCE_TIMEOUT_SECS
from tests.support.daemon import eventually, service


def failure_of(buy, *arguments, **options):
    with pytest.raises(TaskFailed) as caught:
        buy(*arguments, **options)
    return caught.value


def test_a_repeated_task_id_is_bought_once(pair, client):
    for _ in range(2):
        order = client.buy("seller", "echo", {"text": "é"}, task_id="once", max_price=25)
        assert (order.result, order.state) == ('{"text": "é"}', "completed")
        assert (order.task_id, order.charged) == ("once", 25)
    assert pair.seller.runs()["once"] == 1


def test_whatever_did_not_complete_raises(client, tmp_path):
    failed = failure_of(client.buy, "seller", "echo", "fail")
    assert failed.order.state == "failed" and failed.order.error in str(failed)
    assert pickle.loads(pickle.dumps(failed)).order == failed.order
    for peer, options, code in [
        ("seller", {"max_price": 24}, "max_price"),
        ("nobody", {}, "unknown_peer"),
        ("seller", {"files": [tmp_path / "missing"]}, "bad_attachment"),
    ]:
        for begin in (client.buy, client.start):
            refused = failure_of(begin, peer, "echo", "hi", **options)
            assert (refused.code, refused.order.state, refused.order.charged) == (
                code,
                "refused",
                0,
            )
    with Client(tmp_path) as nowhere:
        assert failure_of(nowhere.buy, "seller", "echo", "hi").code == "no_daemon"
        with pytest.raises(Failure, match="no daemon is listening"):
            list(nowhere.map("seller", "echo", ["hi"]))


def test_files_long_prompts_and_large_results(client, tmp_path):
    data = bytes(range(256)) * 20_000
    (tmp_path / "a.bin").write_bytes(data)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/a.bin").write_text("second")
    fields = {"doc": tmp_path / "other/a.bin"}
    order = client.buy("seller", "dump", fields, files=[str(tmp_path / "a.bin")])
    expected = b'{"doc": "2-a.bin"}|a.bin\n' + data + b"|2-a.bin\nsecond"
    assert order.result == expected
    client.save_result("seller", order.task_id, tmp_path / "result")
    assert (tmp_path / "result").read_bytes() == expected
    assert client.buy("seller", "dump", "é" * 1_000_000).result == "é" * 1_000_000


def test_map_keeps_the_order_and_reports_failures(pair, client):
    prompts = ["sleep:0.3", "fail", *map(str, range(30))]
    for _ in range(2):
        orders = list(client.map("seller", "echo", iter(prompts), jobs=3, batch_id="m"))
        assert [order.result for order in orders] == ["sleep:0.3", None, *prompts[2:]]
    assert [pair.seller.runs()[order.task_id] for order in orders] == [1] * len(prompts)

    results = client.map("seller", "echo", ["a", "b", 3, "d"])
    assert [next(results).result, next(results).result] == ["a", "b"]
    with pytest.raises(TypeError, match="not int"):
        next(results)


def test_map_reads_only_a_little_ahead(client):
    numbers = itertools.count()
    prompts = ("sleep:1" if number == 0 else "x" for number in numbers)
    assert next(client.map("seller", "echo", prompts, jobs=2)).result == "sleep:1"
    assert next(numbers) <= 16


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(6) as threads:
        orders = threads.map(lambda n: client.buy("seller", "echo", str(n)), range(24))
        assert [order.result for order in orders] == list(map(str, range(24)))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_async_client(pair, backend, tmp_path):
    (tmp_path / "large").write_bytes(data := backend.encode() * 700_000)
    results = {}

    async def buy(client, name, *arguments, **options):
        results[name] = (await client.buy("seller", *arguments, **options)).result

    async def main():
        async with AsyncClient(pair.buyer.config) as client:
            async with anyio.create_task_group() as group:  # noqa: SIM117
                # This task reads for the others at first, and is then cancelled.
                async with anyio.create_task_group() as slow:
                    slow.start_soon(
                        lambda: client.buy("seller", "echo", "sleep:600", task_id=backend)
                    )
                    await anyio.to_thread.run_sync(eventually, lambda: pair.seller.runs()[backend])
                    await buy(client, "file", "dump", files=[tmp_path / "large"])
                    for number in range(70):
                        group.start_soon(buy, client, number, "echo", str(number))
                    await anyio.wait_all_tasks_blocked()
                    slow.cancel_scope.cancel()
            assert (await client.cancel("seller", backend)).state == "cancelled"
            return [order.result async for order in client.map("seller", "echo", ["a", "b"])]

    assert anyio.run(main, backend=backend) == ["a", "b"]
    assert results == {"file": "|large\n" + data.decode()} | {n: str(n) for n in range(70)}


def test_purchases_outlive_a_restart_of_the_daemon(daemons):
    gate = "while [ ! -e marks/go ]; do echo > marks/begun-$(cat); sleep 0.1; done; echo done"
    seller = daemons("seller", [service("gate", 25, command=["sh", "-c", gate])]).start()
    buyer = daemons("buyer")
    buyer.peers = [seller.as_peer()]
    with Client(buyer.start().directory) as client, ThreadPoolExecutor() as threads:
        client.describe("seller")
        one = threads.submit(client.buy, "seller", "gate", "a")
        many = threads.submit(list, client.map("seller", "gate", ["b", "c"]))
        eventually(lambda: all((seller.marks / f"begun-{name}").exists() for name in "abc"))
        buyer.kill()
        (seller.marks / "go").touch()
        buyer.start()
        assert [order.result.strip() for order in (one.result(), *many.result())] == ["done"] * 3
    assert seller.json("earnings")["totals"][0]["paid"] == "75"

    with Client(buyer.directory, reconnect_secs=0.3) as client:
        client.describe("seller")
        buyer.kill()
        lost = failure_of(client.buy, "seller", "gate", "d", task_id="d").order
    assert (lost.state, lost.task_id) == ("unknown", "d")


@pytest.mark.slow
def test_a_purchase_waits_for_a_provider_that_is_silent_for_over_a_minute(daemons):
    seller, buyer = daemons("seller", [service("echo", 25)]).start(), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    with Client(buyer.start().directory) as client, ThreadPoolExecutor() as threads:
        one = threads.submit(client.buy, "seller", "echo", "sleep:10")
        many = threads.submit(list, client.map("seller", "echo", ["sleep:11"]))
        followed = threads.submit(client.start("seller", "echo", "sleep:12").wait)
        eventually(lambda: len(seller.runs()) == 3)
        seller.process.send_signal(signal.SIGSTOP)
        time.sleep(SILENCE_TIMEOUT_SECS + 20)
        seller.process.send_signal(signal.SIGCONT)
        orders = one.result(), *many.result(), followed.result()
    assert [order.result for order in orders] == ["sleep:10", "sleep:11", "sleep:12"]


def test_the_package_imports_the_client_only_when_asked():
    script = (
        "import json, sys; before = set(sys.modules); import tallynode, tallynode.client;"
        "print(json.dumps(sorted({name.split('.')[0] for name in set(sys.modules) - before})));"
        "from tallynode.client import Client; print(json.dumps(list(sys.modules)))"
    )
    lines = subprocess.check_output([sys.executable, "-c", script]).splitlines()
    at_first, with_client = map(json.loads, lines)
    assert set(at_first) - sys.stdlib_module_names == {"tallynode"}
    assert not {"anyio", "asyncio", "attrs", "trio"} & set(with_client)
