"""Workers that pass their tasks on to other systems. Each runs on asyncio, in its own process.

An adapter's `run` starts the work and returns a handle. The daemon stores the handle, and then asks
`attach` for the result, also after a restart. If the handle was lost, `attach` finds the work by
the admission's id.
"""
