from tests.crash.run import run


def test_ten_kills_under_paid_load(tmp_path):
    statistics, problems = run(tmp_path, kills=10, seed=1)
    assert problems == []
    for victim in ("the seller", "the buyer", "a worker"):
        assert statistics[f"kills of {victim}"]
    assert statistics["restarts of the seller"] and statistics["restarts of the buyer"]
    assert 0 < statistics["purchases that a prepaid balance paid"] < statistics["purchases"]
    assert statistics["top-ups"] and statistics["withdrawals"]
    assert statistics["results that the buyer downloaded"]
    assert (
        statistics["payments that ended as a result"]
        and statistics["kills with a purchase under way"]
    )
