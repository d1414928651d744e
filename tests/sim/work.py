"""The work that simulated buyers ask for. A prompt says what its task does."""

import zlib
from pathlib import Path

from attrs import frozen

# An output over this size is kept as a file. The real limit is 1 MiB, which is slow to transfer.
JOURNALED_OUTPUT_BYTES = 4096
# The first size fits in a reply. The second is downloaded from the seller's journal, and the third
# is downloaded from a file, in two pieces.
RESULT_BYTES = (0, 2000, 17_000)
# What a worker says that a task used. The last is over every price.
CHARGES = (None, 0, 7, 7, 400, 400, 99_999)


@frozen
class Work:
    """A prompt is "ENDING SECONDS BUYER RESULT_BYTES NONCE"."""

    prompt: str
    ending: str
    seconds: float
    buyer: str
    result_bytes: int

    @classmethod
    def of(cls, prompt):
        ending, seconds, buyer, result_bytes, _ = prompt.split()
        return cls(prompt, ending, float(seconds), buyer, int(result_bytes))

    @property
    def result(self):
        """The prompt, repeated until the result has at least `result_bytes`."""
        return self.prompt.encode() * (self.result_bytes // len(self.prompt) + 1)

    @property
    def charge(self):
        return CHARGES[zlib.crc32(self.prompt.encode()) % len(CHARGES)]

    def write_if_large(self, result_file):
        """Write a large result to the job's file, if the job has one. Return whether it did."""
        if is_written := result_file is not None and len(self.result) > JOURNALED_OUTPUT_BYTES:
            Path(result_file).write_bytes(self.result)
        return is_written


def prompt_for(buyer, ending="completed", seconds=0.02, result_bytes=0, nonce=0):
    return f"{ending} {seconds} {buyer.name} {result_bytes} {nonce}"
