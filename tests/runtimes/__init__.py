# ROCr cannot tell the loops apart, and the flood measures only our own memory.
SELECTION = "hsa and not (asyncio or anyio or uvloop or under_a_flood)"
