"""A process's peak memory. As a program: that of the `stoker` command that follows."""

import re
import resource
import sys
from pathlib import Path


def peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts a child's ru_maxrss at its parent's.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    from stoker.cli import main

    status = main()
    print(peak_bytes())
    sys.exit(status)
