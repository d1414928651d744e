"""A seller with a paywall on the local chain."""

import pytest

from tests.support.x402_web import token_service, with_paywall


@pytest.fixture
def payee(chain):
    return chain.wallet()


@pytest.fixture
def payer(chain):
    return chain.wallet(1_000_000)


@pytest.fixture
def seller(daemons, chain, facilitator, payee):
    """The daemon is not started yet."""
    services = [token_service("echo", payee, refund_unresolved_after_secs=1)]
    return with_paywall(daemons("seller", services).use_chain(chain, payee, facilitator))
