"""Runs a program as if the kernel's Landlock were older, or missing.

Usage: python old_kernel.py ABI PROGRAM [ARGUMENT]...

With the ABI 0, a seccomp filter takes Landlock away from any PROGRAM and its descendants, as in
`python tests/support/old_kernel.py 0 make demo`. With another ABI, PROGRAM must be `tallynode`. It
then asks the kernel for only those restrictions that the ABI has.
"""

import errno
import os
import runpy
import sys

from tallynode.node.executors.sandbox import confine, landlock, seccomp

LANDLOCK_CREATE_RULESET = 444

if __name__ == "__main__":
    abi, sys.argv = int(sys.argv[1]), sys.argv[2:]
    if abi:
        landlock.abi = lambda: abi
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        refusal = seccomp._compile(
            seccomp._Refusal("", error=errno.ENOSYS), LANDLOCK_CREATE_RULESET
        )
        confine._prctl(confine._PR_SET_NO_NEW_PRIVS, 1)
        confine._install_filter(
            b"".join((*refusal, seccomp._instruction(seccomp._RETURN, seccomp._ALLOW)))
        )
        os.execvp(sys.argv[0], sys.argv)
