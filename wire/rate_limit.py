"""The rate limiter that every part of the node uses. The caller supplies the time."""

from collections.abc import Hashable

MAX_KEYS = 4096


class RateLimiter:
    """A token bucket for each key.

    A bucket starts with `burst` tokens and regains `per_second` tokens each second, up to `burst`.
    A caller that limits only one thing leaves the key out.

    At most `max_keys` buckets are kept. A new key then replaces the key that spent tokens longest
    ago, because that key's bucket is the most likely to be full again already.
    """

    def __init__(self, per_second: float, burst: float, *, max_keys: int = MAX_KEYS) -> None:
        self._per_second = per_second
        self._burst = burst
        self._max_keys = max_keys
        # Each key's tokens and the time at which they were counted, in order of last spending.
        self._buckets: dict[Hashable, tuple[float, float]] = {}

    def available(self, now: float, key: Hashable = None) -> float:
        """Return how many tokens `key` could spend now, without spending any."""
        bucket = self._buckets.get(key)
        if bucket is None:
            return self._burst
        tokens, counted_at = bucket
        return min(self._burst, tokens + (now - counted_at) * self._per_second)

    def allows(self, now: float, key: Hashable = None, *, cost: float = 1) -> bool:
        """Spend `cost` tokens of `key` and return True, or spend nothing and return False."""
        tokens = self.available(now, key)
        if tokens < cost:
            return False
        buckets = self._buckets
        if buckets.pop(key, None) is None and len(buckets) >= self._max_keys:
            del buckets[next(iter(buckets))]
        buckets[key] = tokens - cost, now
        return True
