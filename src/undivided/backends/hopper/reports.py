"""Reads the assembler's account of a kernel."""

import re

from undivided.backends.common.builds import Report


def report(log: str, dynamic_shared_bytes: int, harmless_bytes: int = 0) -> Report:
    def number(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    registers, spilled = number(r"Used (\d+) registers"), number(r"(\d+) bytes spill stores")
    if not registers:
        raise RuntimeError(f"the assembler gave no account of the kernel:\n{log}")
    faults, warnings = (tuple(re.findall(f"{start}.*", log)) for start in ("Potential Performance Loss", "warning"))
    if (local := max(spilled, number(r"(\d+) bytes stack frame"))) > harmless_bytes:
        warnings += (f"keeps {local} bytes in local memory",)
    return Report(registers, dynamic_shared_bytes + number(r"(\d+) bytes smem"), spilled, faults, warnings)
