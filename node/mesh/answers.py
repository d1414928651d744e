"""The wait for an answer to any attempt of one call."""

import math

import trio

from tallynode.wire.rpc.fragments import Reassembly, is_fragment
from tallynode.wire.rpc.frames import Response
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.packet import Dropped


class Answer:
    def __init__(self, budget: Budget) -> None:
        self.settled = trio.Event()
        self.response: Response | None = None  # Still None when settled: the session is gone.
        self.fragment_at = -math.inf
        self._budget = budget
        self._held = 0
        self._partial: dict[int, Reassembly] = {}

    def deliver(self, call_id: int, response: Response, now: float) -> None:
        if self.response is not None:
            return
        if is_fragment(response):
            if not self._budget.take(len(response.body)):
                raise Dropped("dropped_reassembly_limit")
            self._held += len(response.body)
            whole = self._partial.setdefault(call_id, Reassembly()).add(response)
            self.fragment_at = now
            if whole is None:
                return
            response = whole
        self.response = response
        self.settled.set()

    def release(self) -> None:
        self._budget.give_back(self._held)
