"""The sandbox, which keeps a service's programs away from the node and from other services.

- rules.py decides which paths a program may read and write, and landlock.py enforces that.
- seccomp.py refuses the system calls that Landlock does not control.
- confine.py applies both to a new process, and drops the process's capabilities.
- directories.py makes the directories that belong to one service.
- modes.py undoes a `chmod` of the node's files, which neither mechanism can refuse.
- support.py says what this kernel can enforce, and explains a denial to the operator.
"""
