"""A load generator, which runs inside the Net node so that no pipe slows its calls."""

import math
import re
import threading
import time
from collections import Counter

RETRY_SECS = 0.02


def _percentile_ms(ascending_secs, share):
    if not ascending_secs:
        return None
    return round(ascending_secs[math.ceil(share * len(ascending_secs)) - 1] * 1000, 3)


class Load:
    """Runs one job `count` times from several threads. No job starts after `seconds`."""

    def __init__(self, count, seconds):
        self._left = count
        self._deadline = time.monotonic() + seconds
        self._lock = threading.Lock()
        self._latencies = []
        self._last_success = math.inf
        self._errors = Counter()
        self._counters = Counter(retries=0, polls=0)

    def count(self, name):
        with self._lock:
            self._counters[name] += 1

    def retry(self, step, until, retry_on):
        """Repeat `step` while its status is `retry_on`. It must end with the status `until`."""
        while (reply := step())["status"] == retry_on and time.monotonic() < self._deadline:
            self.count("retries")
            time.sleep(RETRY_SECS)
        if reply["status"] != until:
            raise RuntimeError(f"{reply['status']}: {reply.get('message', '')}")
        return reply

    def run(self, job, concurrency):
        threads = [threading.Thread(target=self._work, args=(job,)) for _ in range(concurrency)]
        began = time.monotonic()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        latencies = sorted(self._latencies)
        return {
            "done": len(latencies),
            # The time ends at the last success, so that the timeout of one lost call does not
            # set the rate.
            "per_s": round(len(latencies) / (self._last_success - began), 3),
            "p50_ms": _percentile_ms(latencies, 0.50),
            "p99_ms": _percentile_ms(latencies, 0.99),
            "errors": dict(self._errors),
            **self._counters,
        }

    def _claim_job(self):
        with self._lock:
            self._left -= 1
            return self._left >= 0 and time.monotonic() < self._deadline

    def _work(self, job):
        while self._claim_job():
            began = time.monotonic()
            try:
                job()
            except Exception as error:  # noqa: BLE001 - every failure belongs in the report.
                with self._lock:
                    self._errors[re.sub(r"[0-9a-f]{16,}", "#", str(error))[:200]] += 1
            else:
                with self._lock:
                    self._last_success = time.monotonic()
                    self._latencies.append(self._last_success - began)
