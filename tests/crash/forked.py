"""Daemons that start fast: each is forked from a process that has only done the imports."""

import multiprocessing
import os
import sys

from tallynode.node.cli.main import main
from tests.support.daemon import Daemon, eventually

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "tallynode.node.process",
        "tallynode.node.cli.program",
        "tallynode.node.cli.commands.run",
        __name__,
    ]
)


def _run(config):
    os.dup2(os.open(config.with_name("daemon.log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    sys.argv = ["tallynode", "--config", str(config), "run"]
    main()


class ForkedDaemon(Daemon):
    def start(self):
        self.write_config()
        ready = self.log().count(" is ready on ")
        self.process = _FORKS.Process(target=_run, args=(self.config,))
        self.process.start()

        def is_ready():
            assert self.process.is_alive(), self.log()
            return self.log().count(" is ready on ") > ready

        eventually(is_ready, 60)
        return self

    def kill(self):
        assert self.process.is_alive(), self.log()
        self.close()

    def stop(self):
        self.process.terminate()
        self.process.join(60)
        return self.process.exitcode

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join(30)
