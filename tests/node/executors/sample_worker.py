"""A worker that does what each prompt says, and records what it reads in the file `seen`."""

import json
import os
import signal
import sys


def say(**message):
    print(json.dumps(message), flush=True)


with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
held = {}
for line in sys.stdin:
    with open("seen", "a") as seen:
        seen.write(line)
    message = json.loads(line)
    job = message["id"]
    if message["type"] == "cancel":
        if held.get(job) == "hold":
            say(id=job, error="cancelled")
        continue
    verb, _, rest = message["prompt"].partition(" ")
    if verb == "hold":
        held[job] = verb
    elif verb == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    elif verb == "await":
        signal.signal(signal.SIGUSR1, lambda *_, job=job: say(id=job, result="late"))
        say(id=job, waiting=True)
    elif verb == "raw":
        sys.stdout.buffer.write(rest.replace("ID", job).encode("latin-1") + b"\n")
        sys.stdout.flush()
    elif verb == "big":
        say(id=job, result="\1" * int(rest))
    elif verb == "big-id-last":
        say(result="\1" * int(rest), id=job)
    elif verb == "noise":
        sys.stderr.write("\x1b[2Jnoise\n" * 5000)
        sys.stdout.write("secret\n" * 5000)
        say(id=job, result="")
    elif verb == "die":
        os._exit(3)
    else:
        say(id=job, result=rest)
