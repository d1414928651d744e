"""python -m tests.crash --kills 500 [--seed N]

The seed fixes what is killed or restarted, the pauses and the work. The machine's timing decides at
which step of a purchase each kill lands.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.crash.run import run
from tests.support.daemon import forking

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--kills", type=int, default=500)
parser.add_argument("--seed", type=int, default=random.randrange(2**32))
options = parser.parse_args()
directory, started = Path(tempfile.mkdtemp(prefix="tallynode-crash-")), time.monotonic()


def progress(kills, tasks):
    if kills % 25 == 0 or kills == options.kills:
        print(f"{kills} kills, {tasks} tasks, {time.monotonic() - started:.0f} s", flush=True)


print(
    f"seed {options.seed}; the nodes are in {directory}, and stay if anything is wrong", flush=True
)
with forking():
    statistics, problems = run(directory, options.kills, options.seed, progress)
for name, number in statistics.items():
    print(f"{number:>10}  {name}")
if problems:
    sys.exit("\n".join(problems))
shutil.rmtree(directory)
print("Nothing ran twice or unpaid, and the buyer has paid for exactly the results that it holds.")
