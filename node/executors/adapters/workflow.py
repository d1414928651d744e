"""The worker of a `temporal` service, which starts a Temporal workflow for each task.

The workflow's id is made from the admission's id, so Temporal itself refuses a second start.
"""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from temporalio import exceptions
from temporalio.api.enums.v1 import TaskQueueType, WorkflowTaskFailedCause
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from tallynode import Cancelled, Failed, Handle, NotStarted, Retry, Task, Unknown
from tallynode.node.executors.adapters.serving import LATE_START_SECS, serve, task_metadata

ID_PREFIX = "tallynode-"
# A request to start a workflow must have timed out before `_find` gives up on the workflow.
CALL_TIMEOUT = timedelta(seconds=LATE_START_SECS - 1)
HEALTH_CALL_TIMEOUT = timedelta(seconds=4)
CLEAN_UP_SECS = 10  # A cancelled workflow has this long to clean up before it is terminated.
# Temporal ends a workflow this long after the task's deadline, even if the node is gone.
OVERTIME_SECS = 60
POLL_SECS = 0.5
FIRST_CHECK_SECS = 1.0  # The pauses between checks for a workflow that can never finish.
LONGEST_CHECK_SECS = 5.0

_TOO_LARGE = "a result or an argument in the workflow is over Temporal's size limit"
_TOO_LARGE_CAUSES = (
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_PAYLOADS_TOO_LARGE,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_GRPC_MESSAGE_TOO_LARGE,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_REQUEST_TOO_LARGE,
)
_SIZE_REASON = re.compile("size limit|too ?large", re.IGNORECASE)
_TOO_LARGE_ERROR_TYPE = "PayloadsTooLarge"

_REFUSALS = (
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
)


@contextmanager
def _translating_errors(workflow_id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise Unknown(f"Temporal no longer knows the workflow {workflow_id}") from error
        raise Retry("Temporal did not answer") from error


async def _size_error(handle: WorkflowHandle[Any, Any]) -> str | None:
    """Return Temporal's message if a payload is too large. Temporal would retry that for ever."""
    description = (await handle.describe(rpc_timeout=CALL_TIMEOUT)).raw_description
    for activity in description.pending_activities:
        if activity.last_failure.application_failure_info.type == _TOO_LARGE_ERROR_TYPE:
            return activity.last_failure.message
    if description.pending_workflow_task.attempt <= 1:
        return None
    message = None
    async for event in handle.fetch_history_events(rpc_timeout=CALL_TIMEOUT):
        if event.HasField("workflow_task_failed_event_attributes"):
            failed = event.workflow_task_failed_event_attributes
            is_size = failed.cause in _TOO_LARGE_CAUSES
            message = (failed.failure.message or _TOO_LARGE) if is_size else None
    return message


async def _wait_for_outcome(handle: WorkflowHandle[Any, Any]) -> object:
    """Wait for the workflow's outcome, and end a workflow that is stuck on a large payload."""
    outcome, pause = asyncio.create_task(_outcome(handle)), FIRST_CHECK_SECS
    try:
        while not (await asyncio.wait([outcome], timeout=pause))[0]:
            if (message := await _size_error(handle)) is not None:
                await handle.terminate(reason=_TOO_LARGE, rpc_timeout=CALL_TIMEOUT)
                raise Failed(_TOO_LARGE) from RuntimeError(message)
            pause = min(2 * pause, LONGEST_CHECK_SECS)
        return outcome.result()
    finally:
        outcome.cancel()


async def _outcome(handle: WorkflowHandle[Any, Any]) -> object:
    try:
        return await handle.result()
    except WorkflowFailureError as error:
        cause: BaseException = error.cause
    # The server ends such a workflow itself if the Temporal worker has not checked the size.
    if isinstance(cause, exceptions.TerminatedError) and _SIZE_REASON.search(cause.message):
        raise Failed(_TOO_LARGE) from cause
    if isinstance(cause, exceptions.CancelledError | exceptions.TerminatedError):
        raise Cancelled(f"{type(cause).__name__}: {cause}")
    while isinstance(cause, exceptions.ActivityError | exceptions.ChildWorkflowError):
        cause = cause.cause or RuntimeError(cause.message)
    if isinstance(cause, exceptions.TimeoutError):
        raise Failed("the workflow timed out") from cause
    # Temporal wraps an unexpected exception in an ApplicationError whose `type` names the class.
    # Such a message may hold a secret, so only an error with no `type` is shown to the requester.
    if isinstance(cause, exceptions.ApplicationError) and not cause.type:
        raise Failed(cause.message)
    raise Failed("the workflow failed") from cause


class TemporalAdapter:
    """Starts, follows and cancels the workflows of one service."""

    def __init__(
        self,
        server: str,
        namespace: str,
        workflow: str,
        task_queue: str,
        tls: bool,
        needs_pollers: bool,
    ) -> None:
        self._server = server
        self._namespace = namespace
        self._workflow = workflow
        self._task_queue = task_queue
        self._tls = tls
        self._needs_pollers = needs_pollers
        self._client: Client | None = None
        self._connecting = asyncio.Lock()

    async def health(self, task: Task) -> None:
        request = DescribeTaskQueueRequest(
            namespace=self._namespace,
            task_queue=TaskQueue(name=self._task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        try:
            service = (await self._connect(task)).workflow_service
            queue = await service.describe_task_queue(request, timeout=HEALTH_CALL_TIMEOUT)
        except (Retry, RPCError) as error:
            raise Failed(f"Temporal at {self._server}: {error}") from None
        if self._needs_pollers and not queue.pollers:
            raise Failed(f"no Temporal worker polls the task queue {self._task_queue!r}")

    async def run(self, prompt: str, task: Task) -> object:
        try:
            client = await self._connect(task)
        except Retry as error:
            raise NotStarted("the workflow's server could not be reached") from error
        try:
            await client.start_workflow(
                self._workflow,
                prompt,
                id=ID_PREFIX + task.id,
                task_queue=self._task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
                execution_timeout=timedelta(
                    seconds=task.deadline - task.started_at + OVERTIME_SECS
                ),
                # The fields are nested under one key, because Temporal drops a key that holds [].
                memo=task_metadata(task),
                rpc_timeout=CALL_TIMEOUT,
            )
        except exceptions.WorkflowAlreadyStartedError:
            pass  # That workflow has this admission's id, so it is this task's one run.
        except RPCError as error:
            if error.status in _REFUSALS:
                raise NotStarted("the workflow was refused") from error
            raise Retry("Temporal did not answer the start") from error
        return Handle(ID_PREFIX + task.id)

    async def attach(self, task: Task) -> object:
        with _translating_errors(ID_PREFIX + task.id):
            handle = await self._find(task)
            return Handle(handle.id) if task.handle is None else await _wait_for_outcome(handle)

    async def abort(self, task: Task) -> object:
        with _translating_errors(ID_PREFIX + task.id):
            handle = await self._find(task)
            # If the cancel fails, either the workflow has ended or the next call fails too.
            with suppress(RPCError):
                await handle.cancel(rpc_timeout=CALL_TIMEOUT)
            with suppress(TimeoutError):
                return await asyncio.wait_for(_outcome(handle), CLEAN_UP_SECS)
            with suppress(RPCError):
                await handle.terminate(
                    reason="its task was cancelled or timed out", rpc_timeout=CALL_TIMEOUT
                )
            return await _outcome(handle)

    async def _find(self, task: Task) -> WorkflowHandle[Any, Any]:
        """Return the task's workflow. With no stored handle, first check that it was started."""
        client = await self._connect(task)
        handle = client.get_workflow_handle(ID_PREFIX + task.id)
        give_up_at = time.monotonic() + LATE_START_SECS
        while task.handle is None:
            is_last_attempt = time.monotonic() >= give_up_at
            try:
                await handle.describe(rpc_timeout=CALL_TIMEOUT)
                break
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                if is_last_attempt:
                    if await self._is_within_retention(client, task):
                        raise NotStarted("the task could not be started") from error
                    raise
            await asyncio.sleep(POLL_SECS)
        return handle

    async def _is_within_retention(self, client: Client, task: Task) -> bool:
        """Return whether Temporal would still have a record of the workflow, had it started."""
        request = DescribeNamespaceRequest(namespace=self._namespace)
        namespace = await client.workflow_service.describe_namespace(request, timeout=CALL_TIMEOUT)
        retention = namespace.config.workflow_execution_retention_ttl.seconds
        return time.time() - task.started_at < retention

    async def _connect(self, task: Task) -> Client:
        if self._client is None:
            async with self._connecting:
                self._client = self._client or await self._open(task)
        return self._client

    async def _open(self, task: Task) -> Client:
        pem = {name: text.encode() + b"\n" for name, text in task.secrets.items()}
        tls = TLSConfig(
            server_root_ca_cert=pem.get("ca"),
            client_cert=pem.get("cert"),
            client_private_key=pem.get("key"),
        )
        try:
            return await asyncio.wait_for(
                Client.connect(
                    self._server,
                    namespace=self._namespace,
                    api_key=task.secrets.get("api_key"),
                    tls=self._tls and tls,
                ),
                HEALTH_CALL_TIMEOUT.total_seconds(),
            )
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise Retry(f"cannot connect: {str(error) or 'timed out'}") from None


if __name__ == "__main__":
    serve(TemporalAdapter)
