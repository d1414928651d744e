"""Key rotation under partitions: one seed each time, and more when slow tests run."""

import pytest

from tallynode.wire.members.keyring import Keyring
from tests.sim.rotation import simulate


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
)
def test_members_end_with_the_newest_key_and_outsiders_never_get_it(seed):
    seen = simulate(7, 60, seed)
    assert seen["rotations"] >= 1
    assert seen["finished"] >= 5
    if seed == 0:
        assert seen["removals"] >= 1
        assert seen["members that missed a rotation"] >= 1


def test_the_simulation_notices_a_session_with_an_outsider(monkeypatch):
    monkeypatch.setattr(Keyring, "allows", lambda *arguments, **options: True)
    with pytest.RaisesGroup(
        pytest.RaisesExc(AssertionError, match="has a session with"), flatten_subgroups=True
    ):
        simulate(7, 60, 0)
