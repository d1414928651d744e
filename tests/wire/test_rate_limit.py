from tallynode.wire.rate_limit import RateLimiter


def test_a_bucket_saves_up_no_more_than_its_burst():
    limiter = RateLimiter(10, 3)
    assert [sum(limiter.allows(now) for _ in range(9)) for now in (0.0, 0.25, 100.0)] == [3, 2, 3]


def test_each_key_has_its_own_bucket_and_a_refusal_spends_nothing():
    limiter = RateLimiter(1, 5)
    assert limiter.allows(0, "a", cost=3)
    assert not limiter.allows(0, "a", cost=3)
    assert [limiter.available(0, key) for key in "ab"] == [2, 5]


def test_a_new_key_replaces_the_key_that_spent_longest_ago():
    limiter = RateLimiter(1, 5, max_keys=2)
    for key in "abac":
        assert limiter.allows(0, key)
    assert [limiter.available(0, key) for key in "abc"] == [3, 5, 4]
