"""How a difference between two nodes' clocks is put into words."""

# Net refuses a quote request from a clock that is further ahead than this.
TOLERATED_SECS = 5.0


def difference(whose: str, other: str, ahead_secs: float | None) -> str | None:
    """Say how far the clock of `whose` is ahead of the other, or None if that does not matter."""
    if ahead_secs is None or abs(ahead_secs) < TOLERATED_SECS:
        return None
    side = "ahead of" if ahead_secs > 0 else "behind"
    return f"{whose}'s clock is {abs(ahead_secs):.0f} s {side} {other}'s clock"
