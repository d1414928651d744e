"""The page "Sell a model", with the real model, as its reader follows it."""

import json
import shlex

from tests.support import manual
from tests.support.external import model_environment, require_sandbox
from tests.support.netnode import get

PAGE = "guide/model.md"
CAT = "Our cat sleeps on the sofa all day.\n"


def commands(heading):
    (block,) = manual.blocks(f"{PAGE}#{heading}", "sh")
    return [shlex.split(line)[1:] for line in block.splitlines()]


def test_a_real_model_is_tried_and_sold_as_the_guide_says(daemons, tmp_path, monkeypatch):
    require_sandbox()
    environment = model_environment()
    (code,) = manual.blocks(f"{PAGE}#write-the-function", "python")
    (entry,) = manual.blocks(f"{PAGE}#write-the-function", "toml")
    assert sum(map(bool, (code + entry).splitlines())) < 30
    seller = daemons("seller", [manual.documented_service(f"{PAGE}#write-the-function")])
    (seller.directory / "search.py").write_text(code)
    (seller.directory / "model-venv").symlink_to(environment)
    (seller.directory / "minilm").symlink_to(environment / "minilm")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text(manual.blocks(f"{PAGE}#try-it", "text")[0])
    buyer = daemons("buyer")
    buyer.peers = [seller.start().as_peer()]
    buyer.start()

    tried = seller.json(*commands("try-it")[0])
    assert tried["result"] == CAT and 20 < int(tried["charged"]) < 60

    describe, buy = commands("sell-it")
    assert b"document   file" in buyer.cli(*describe).stdout
    bought = buyer.cli(*buy, "--json")
    order = json.loads(bought.stdout)
    assert (order["result"], order["amount"], order["charged"]) == (CAT, "5000", tried["charged"])
    assert CAT.encode() in bought.stderr  # With --json, the live output is on standard error.
    assert get(seller, "/v1/tasks")["items"][0]["charged"] == tried["charged"]
