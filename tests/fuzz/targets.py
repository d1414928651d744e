"""Every parser under test, by name."""

from tests.fuzz import bodies, executors, members, organisation, prepaid, transport, x402_http

TARGETS = (
    transport.TARGETS
    | bodies.TARGETS
    | executors.TARGETS
    | members.TARGETS
    | organisation.TARGETS
    | prepaid.TARGETS
    | x402_http.TARGETS
)
