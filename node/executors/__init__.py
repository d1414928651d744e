"""Running the programs that do a provider's tasks.

The rest of the daemon sees only the `Launcher` in launcher.py, which has two implementations.

- local.py starts programs as children of this process. A `command` gets a new process for each
  task (command.py). A `worker` is a long-running process that is sent many tasks (worker/).
- runner/ sends each job over a socket to the runner, which is a process of another user. The runner
  then uses local.py itself. The systemd units use this launcher.

A service's programs start inside a sandbox (sandbox/), with either launcher.

The adapters (adapters/) are workers that pass their tasks on to an A2A agent or to Temporal.
"""
