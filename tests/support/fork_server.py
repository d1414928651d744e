"""A process that imports modules of tallynode once, and forks a `tallynode` for each request.

Run as `fork_server.py DESCRIPTOR MODULE...`. A request arrives on that socket as JSON, with four
descriptors: the three standard streams, and a pipe. The pipe gets one line with the process id, and
later one with the exit status. `forked.py` is the client.
"""

import gc
import json
import os
import select
import socket
import sys
from contextlib import suppress
from importlib import import_module

MAX_REQUEST_BYTES = 1 << 17


def _report(pipe, number):
    with suppress(BrokenPipeError):  # The client has lost interest in this process.
        os.write(pipe, b"%d\n" % number)


def _fork_for_requests(requests):
    """Return only in a forked process, with its request. Exit when the client closes the socket."""
    children = {}  # Each pidfd has a process id and a pipe.
    while True:
        ready = select.select([requests, *children], [], [])[0]
        for pidfd in children.keys() & ready:
            pid, pipe = children.pop(pidfd)
            _report(pipe, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(pipe)
            os.close(pidfd)
        if requests not in ready:
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 4)
        if not message:
            sys.exit()
        *streams, pipe = descriptors
        if (pid := os.fork()) == 0:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            requests.close()
            for descriptor in (*descriptors, *children, *(pipe for _, pipe in children.values())):
                os.close(descriptor)
            return json.loads(message)
        for stream in streams:
            os.close(stream)
        children[os.pidfd_open(pid)] = pid, pipe
        _report(pipe, pid)


def main():
    gc.disable()
    for module in sys.argv[2:]:
        import_module(module)
    gc.freeze()  # A collection in a forked process would copy every page that it searched.
    gc.enable()
    request = _fork_for_requests(socket.socket(fileno=int(sys.argv[1])))
    sys.argv = request["argv"]
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    import_module("tallynode.node.cli.main").main()


if __name__ == "__main__":
    main()
