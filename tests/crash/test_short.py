from tests.crash.run import run


def test_ten_kills_under_paid_load(tmp_path):
    statistics, problems = run(tmp_path, kills=10, seed=1)
    assert problems == []
    assert statistics["kills of the seller"] and statistics["kills of the buyer"]
    assert (
        statistics["payments that ended as work"] and statistics["kills with a purchase under way"]
    )
