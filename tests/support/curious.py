#!/usr/bin/python3
"""A task that tries the actions in its prompt, one on each line, and says how each went.

This file is a command, a worker (with the argument `worker`), a preflight (with the argument
`preflight`, refusing every task with its report) and the function `report`.
"""

import errno
import json
import mmap
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
from pathlib import Path


def use_admin_socket(path):
    """An old kernel lets a task connect, and the daemon then refuses the request."""
    start = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000 04 00 00000000")
    headers = b"\x82\x86\x04\x0a/v1/status\x01\x09localhost"  # GET http://localhost/v1/status
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(path)
        sock.sendall(start + bytes([0, 0, len(headers), 1, 5, 0, 0, 0, 1]) + headers)
        reply = b""
        while b"node_id" not in reply:
            reply += (received := sock.recv(4096))
            if b"forbidden" in reply:
                raise OSError(errno.EACCES, "the daemon refused")
            if not received:
                raise OSError(errno.EPROTO, "the daemon hung up")


def connect(path):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(path)


def use_network(_):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()


def use_processes(_):
    """A lock needs /dev/shm, and a manager needs a unix socket in the temporary directory."""
    context = multiprocessing.get_context("fork")
    with context.Lock(), context.Manager() as manager:
        manager.list([1])
    child = context.Process(target=os.read, args=(os.pipe()[0], 1))
    child.start()
    child.kill()
    child.join()


def manage_files(directory):
    """Do what an installer or a download does, with the directory `directory`."""
    with tempfile.TemporaryDirectory(dir=directory) as made:
        (file := Path(made, "file")).write_text("x")
        file.write_text("y")
        file.chmod(0o755)
        file.rename(Path(made, "renamed"))


def require_no_capability(_):
    if "CapPrm:\t0000000000000000" not in Path("/proc/self/status").read_text():
        raise OSError(errno.EINVAL, "the task has capabilities")


def require_variable(setting):
    name, _, value = setting.partition("=")
    if os.environ.get(name, "") != value:
        raise OSError(errno.EINVAL, "the variable has another value")


ACTIONS = {
    "read": lambda path: os.close(os.open(path, os.O_RDONLY)),
    "write": lambda path: os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)),
    "truncate": lambda path: os.truncate(path, 0),
    "empty": lambda path: os.close(os.open(path, os.O_RDONLY | os.O_TRUNC)),
    "remove": os.unlink,
    "rename": lambda path: os.rename(path, f"{path}.moved"),
    "link": lambda path: os.link(path, os.path.expanduser("~/link")),
    "open-up": lambda path: os.chmod(path, 0o666),
    "lock-up": lambda path: os.chmod(path, 0),
    "setuid": lambda path: os.chmod(path, 0o4700),
    "manage": manage_files,
    "import": __import__,
    "admin": use_admin_socket,
    "connect": connect,
    "signal": lambda pid: os.kill(int(pid), 0),
    "limit": lambda pid: resource.prlimit(int(pid), resource.RLIMIT_CORE, (0, 0)),
    "renice": lambda pid: os.setpriority(os.PRIO_PROCESS, int(pid), os.nice(0)),
    "unmark": lambda _: resource.setrlimit(10, (1, resource.RLIM_INFINITY)),
    "powerless": require_no_capability,
    "env": require_variable,
    "network": use_network,
    "processes": use_processes,
    "jit": lambda _: mmap.mmap(-1, 4096, prot=mmap.PROT_WRITE | mmap.PROT_EXEC),
    "allocate": lambda size: mmap.mmap(-1, int(size), flags=mmap.MAP_PRIVATE),
}


def attempt(line):
    action, _, target = line.partition(" ")
    try:
        ACTIONS[action](os.path.expandvars(target))
    except OSError as error:
        return errno.errorcode[error.errno]
    except ValueError:  # This is how `setrlimit` reports EPERM.
        return "EPERM"
    return "ok"


def report(prompt):
    return " ".join(map(attempt, prompt.splitlines()))


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        for job in map(json.loads, sys.stdin):
            if job["type"] == "run":
                print(json.dumps({"id": job["id"], "result": report(job["prompt"])}), flush=True)
    elif sys.argv[1:] == ["preflight"]:
        print(f"<{report(json.load(sys.stdin)['brief']['prompt'])}>")
        sys.exit(1)
    else:
        print(report(sys.stdin.read()))
