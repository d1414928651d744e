"""`find` with words, or with nothing."""

from tallynode.client import Client
from tests.support.daemon import eventually, service


def test_the_mesh_is_listed_and_searched(daemons, released_daemons):
    near = daemons(
        "near",
        [
            service("summarize", 25, description="Shortens a TEXT."),
            service("summarize-pdf", 5, description="Reads a file."),
        ],
    )
    near.node["name"] = "acme"
    # An earlier release announces no description, so this node has to be asked.
    old = released_daemons("old", [service("summarize", 9, description="Eine Straße of text")])
    old.peers = [near.start().as_peer()]
    buyer = daemons("buyer")
    buyer.peers = [near.as_peer()]
    old.start(), buyer.start()

    with Client(buyer.directory) as client:

        def found(*words):
            return [(row.service_id, row.amount) for row in client.find(*words)]

        everything = [("summarize", "9"), ("summarize", "25"), ("summarize-pdf", "5")]
        eventually(lambda: found() == everything)
        assert found("summarize") == found("Text") == everything[:2]
        assert found("summar") == everything
        assert found("pdf", "READS") == everything[2:]
        assert found("strasse") == everything[:1]
        assert found("pdf", "shortens") == []

    assert [(row["name"], row["description"]) for row in buyer.json("find", "summarize")] == [
        (None, "Eine Straße of text"),
        ("acme", "Shortens a TEXT."),
    ]
    last = buyer.cli("find").stdout.decode().splitlines()[-1].split()
    assert last[1:4] == ["(acme)", "near", "summarize-pdf"] and last[-1] == "file."
