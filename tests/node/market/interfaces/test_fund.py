from contextlib import closing


def test_funding_prints_its_key_and_credits_once(tmp_path, market_daemon, daemons, cli):
    with closing(market_daemon(tmp_path / "host")) as host:
        host.settings = 'network = "mock:net"\nasset = "musd"\n'
        guest, at = daemons("guest"), ("--at", "host", "--json")
        guest.peers = [host.start().as_peer()]
        assert cli(guest.start(), "profile", "add", "shop", *at).status == 0
        first = cli(guest, "fund", 40, "--as", "shop", *at)
        assert (first.status, first.value["state"]) == (0, "completed")
        again = cli(guest, "fund", 40, "--as", "shop", "--key", first.err.split()[1], *at)
        assert (again.status, again.value["task_id"]) == (0, first.value["task_id"])
        assert cli(guest, "fund", 10**6, "--as", "shop", *at).status == 1
        assert cli(guest, "balance", "--as", "shop", *at).value["available"] == "40"

        assert cli(guest, "fund", "0.00002 musd", "--as", "shop", *at).status == 0
        left = cli(host, "withdraw", "0.000005 MUSD", "--as", "shop", "--json")
        assert left.value["available"] == "55"
        for written, cause in (("1 USDC", "the asset is MUSD"), ("0.0000001 MUSD", "finer than")):
            refused = cli(host, "deposit", "shop", written)
            assert refused.status == 2 and cause in refused.err
        assert cli(host, "reopen").status == 0
