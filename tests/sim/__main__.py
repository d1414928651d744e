"""`python -m tests.sim`: run many seeds, or replay one. See docs/internals/testing.md."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import ExitStack

from tests.sim.simulation import simulate

PROGRESS_EVERY = 200


def _timed(seed):
    began = time.process_time()
    return simulate(seed), time.process_time() - began


def _replay(seed):
    outcome = simulate(seed, print)
    print(outcome if outcome.invariant else f"seed {seed} breaks nothing")
    print(f"digest {outcome.digest}")
    return outcome.invariant is not None


def _hunt(seeds, jobs):
    times, reached, failures, cpu = Counter(), Counter(), 0, 0.0
    with ExitStack() as stack:
        each = stack.enter_context(multiprocessing.Pool(jobs)).imap if jobs > 1 else map
        for done, (outcome, seconds) in enumerate(each(_timed, seeds), 1):
            times.update(outcome.tallies)
            reached.update(outcome.tallies.keys())
            cpu += seconds
            if outcome.invariant:
                failures += 1
                print(outcome, flush=True)
            if done % PROGRESS_EVERY == 0:
                print(f"{done} of {len(seeds)} seeds run", file=sys.stderr)
    print(f"{'times':>8} {'seeds':>6}")
    for key in sorted(times):
        print(f"{times[key]:8} {reached[key]:6}  {key[0]}: {key[1]}")
    print(f"{len(seeds)} seeds, {failures} with a violation, {cpu / len(seeds):.3f} s of CPU each")
    return failures > 0


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--seeds", type=_positive, default=100, help="how many to run (100)")
    which.add_argument("--replay", type=int, metavar="SEED", help="run one, and print its trace")
    parser.add_argument("--first", type=int, default=0, help="the first seed (0)")
    parser.add_argument("--jobs", type=_positive, default=1, help="how many processes (1)")
    options = parser.parse_args()
    if options.replay is not None:
        return _replay(options.replay)
    return _hunt(range(options.first, options.first + options.seeds), options.jobs)


if __name__ == "__main__":
    sys.exit(main())
