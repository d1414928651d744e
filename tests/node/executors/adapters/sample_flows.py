"""A Temporal worker whose workflow does what each prompt says. Usage: sample_flows.py ADDRESS"""

import asyncio
import json
import os
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker


@activity.defn
async def work(task_id: str, prompt: str) -> str:
    with open("runs.jsonl", "a") as runs:  # noqa: ASYNC230
        runs.write(json.dumps([task_id, os.getpid()]) + "\n")
    if prompt == "raise":
        raise RuntimeError("a private detail")
    return "x" * 3_000_000 if prompt == "large activity" else prompt.upper()


@workflow.defn(sandboxed=False)
class Sample:
    go = False

    @workflow.signal
    def proceed(self):
        self.go = True

    @workflow.run
    async def run(self, prompt: str):
        if prompt.startswith("wait"):
            await workflow.wait_condition(lambda: self.go)
        if prompt == "fail":
            raise ApplicationError("out of paper")
        if prompt == "data":
            return {"tags": workflow.memo_value("tallynode")["tags"]}
        if prompt.isdigit():
            return "x" * int(prompt)
        if prompt == "anew":
            workflow.continue_as_new("data")
        # A local activity costs the server less, and there are many of those that wait.
        execute = workflow.execute_local_activity if self.go else workflow.execute_activity
        return await execute(
            work,
            args=[workflow.memo_value("tallynode")["task_id"], prompt],
            start_to_close_timeout=timedelta(seconds=60),
            retry_policy=RetryPolicy(maximum_attempts=0 if prompt == "large activity" else 1),
        )


async def main():
    await Worker(
        await Client.connect(sys.argv[1]),
        task_queue="samples",
        workflows=[Sample],
        activities=[work],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ).run()


asyncio.run(main())
