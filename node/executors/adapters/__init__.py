"""Workers that hand tasks to other systems. Each runs on asyncio, in a process of its own."""
