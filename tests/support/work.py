"""The work that test daemons sell, as a `command` or, with the argument `worker`, as a worker.

Every start is first appended to runs.jsonl. As with the Net driver, the prompt `sleep:SECONDS`
waits, `fail` fails, `big:N` gives N bytes, and any other prompt is returned as the result. The
prompt `until:NAME` waits until the test makes the file marks/NAME.
"""

import json
import os
import sys
import threading

RUNS = os.open("runs.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def perform(task_id, prompt, cancelled):
    os.write(RUNS, json.dumps(task_id).encode() + b"\n")
    verb, _, argument = prompt.partition(":")
    if verb == "sleep":
        cancelled.wait(float(argument))
    while verb == "until" and not os.path.exists(f"marks/{argument}"):
        if cancelled.wait(0.02):
            break
    if prompt == "fail":
        return {"error": "asked to fail"}
    return {"result": "x" * int(argument) if verb == "big" else prompt}


def worker():
    cancels, lock = {}, threading.Lock()

    def answer(job):
        reply = perform(job["task_id"], job["prompt"], cancels[job["id"]])
        del cancels[job["id"]]
        with lock:
            print(json.dumps({"id": job["id"], **reply}), flush=True)

    for job in map(json.loads, sys.stdin.buffer):
        if job["type"] == "run":
            cancels[job["id"]] = threading.Event()
            if job["prompt"].startswith(("sleep:", "until:")):
                threading.Thread(target=answer, args=(job,), daemon=True).start()
            else:
                answer(job)
        elif job["type"] == "cancel":
            cancels.get(job["id"], threading.Event()).set()


def command():
    prompt = sys.stdin.buffer.read().decode()
    reply = perform(os.environ["TALLYNODE_TASK_ID"], prompt, threading.Event())
    if "error" in reply:
        sys.exit(reply["error"])
    sys.stdout.buffer.write(reply["result"].encode() + b"\n")


if __name__ == "__main__":
    worker() if sys.argv[1:] == ["worker"] else command()
