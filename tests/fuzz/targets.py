"""Every parser under test, by name."""

from tests.fuzz import bodies, executors, members, transport

TARGETS = transport.TARGETS | bodies.TARGETS | executors.TARGETS | members.TARGETS
