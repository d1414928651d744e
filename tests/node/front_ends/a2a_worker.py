"""A worker for a structured skill. It acts out the scenario that its message's id names."""

import json
import sys
import threading

FILE = {"filename": "output.txt", "mediaType": "text/plain"}


def task(state="COMPLETED", says=None, part=None):
    status = {"state": f"TASK_STATE_{state}"}
    if says is not None:
        status["message"] = {"parts": [{"text": says}]}
    return {"task": {"status": status, "artifacts": [{"parts": [part]}] if part else []}}


SCENARIOS = {
    "artifact-text": task(part={"text": "Generated text content"}),
    "artifact-file-url": task(part={"url": "https://example.com/output.txt", **FILE}),
    "artifact-file": task(part={"raw": "aGk=", **FILE}),
    "artifact-data": task(part={"data": {"key": "value", "count": 42}}),
    "message-response": {"message": {"parts": [{"text": "Direct message response"}]}},
    "input-required": task("INPUT_REQUIRED", "Which one?"),
    "reject-task": task("REJECTED", "rejected"),
    "forged-approval": task("AUTH_REQUIRED"),
    "nonsense": {"task": {"artifacts": 7}},
}


def answer(job):
    asked = json.loads(job["prompt"])
    named = [
        scenario for name, scenario in SCENARIOS.items() if name in asked["message"]["messageId"]
    ]
    texts = [message["parts"][0].get("text") for message in (*asked["history"], asked["message"])]
    result = named[0] if named else task(part={"data": texts})
    sys.stdout.write(json.dumps({"id": job["id"], "result": json.dumps(result)}) + "\n")
    sys.stdout.flush()


for job in map(json.loads, sys.stdin):
    if job["type"] == "run":
        threading.Timer(4 * ("resubscribe" in job["prompt"]), answer, [job]).start()
