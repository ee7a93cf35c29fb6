"""Names the processor on which something was measured."""

import functools
import platform
import re
from pathlib import Path


@functools.cache
def processor() -> str:
    """A description of the processor, since stored measurements hold for only one kind."""
    try:
        text = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        text = ""
    # A virtual machine's name for its processor is often vague, so the numbers go in too.
    fields = re.findall(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", text, re.MULTILINE)
    return " ".join([platform.machine(), *fields])
