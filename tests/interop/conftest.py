import itertools

import pytest

from tests.support.external import NET_VERSIONS
from tests.support.netnode import Rig

_numbers = itertools.count()


@pytest.fixture(scope="module", params=NET_VERSIONS)
def release(request):
    return request.param


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def task_id():
    """One that no other test has used on the nodes that they share."""
    return f"task-{next(_numbers)}"
