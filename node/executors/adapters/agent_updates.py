"""Passing on what a standard A2A agent reports while its task runs."""

from a2a import types as a2a

from tallynode import Task
from tallynode.node.executors.adapters import artifacts


def apply(agent_task: a2a.Task, update: a2a.StreamResponse) -> None:
    """Change the task as one event of the agent's stream says."""
    if update.HasField("task"):
        agent_task.CopyFrom(update.task)
    elif update.HasField("status_update"):
        agent_task.status.CopyFrom(update.status_update.status)
    elif update.HasField("artifact_update"):
        new = update.artifact_update.artifact
        old = next(
            (old for old in agent_task.artifacts if old.artifact_id == new.artifact_id), None
        )
        if old is None:
            agent_task.artifacts.append(new)
        elif update.artifact_update.append:
            old.parts.extend(new.parts)
        else:
            old.CopyFrom(new)


class UpdateReporter:
    """Reports the agent's status messages as progress, and the text of its artifacts as output."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._note = ""
        self._output = ""

    def report(self, agent_task: a2a.Task) -> None:
        note = artifacts.text_of(agent_task.status.message)
        if agent_task.status.state == a2a.TaskState.TASK_STATE_WORKING and note not in (
            "",
            self._note,
        ):
            self._task.progress(None, note)
            self._note = note
        text = artifacts.text_of_artifacts(agent_task.artifacts)
        # Output cannot be taken back, so an artifact that was replaced is left to the result.
        if text is not None and text.startswith(self._output):
            self._task.output(text[len(self._output) :])
            self._output = text
