import json
import resource
import sys

from msgspec.structs import replace

LIMIT = 100 << 20
WORKER = """import json, sys
for job in map(json.loads, sys.stdin):
    print(json.dumps({"id": job["id"], "result": str(len(bytes(int(job["prompt"]))))}), flush=True)
"""


async def test_a_command_cannot_allocate_past_its_limit(programs, run):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    free = programs.program(sys.executable, "-ISc", "bytes(int(input()))")
    limited = replace(free, max_memory_bytes=LIMIT)
    assert (await run(limited, str(LIMIT // 2))).kind == "completed"
    outcome = await run(limited, str(LIMIT))
    assert (outcome.kind, outcome.log.split()[-1]) == ("failed", "MemoryError")
    assert (await run(free, str(LIMIT))).kind == "completed"
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


async def test_nor_can_a_worker(programs, run):
    worker = programs.program(sys.executable, "-ISc", WORKER, kind="worker")
    worker = replace(worker, max_memory_bytes=LIMIT)
    assert json.loads((await run(worker, "5")).output) == 5
    assert (await run(worker, str(LIMIT))).kind == "lost"
