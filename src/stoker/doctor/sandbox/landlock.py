"""Linux's Landlock: the kernel refuses the writes that the overlay cannot see."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system call numbers
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
# The first version refuses every move between folders, even where writing is allowed.
_OLDEST_VERSION = 2

libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *args: int | bytes | None) -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    if (result := getattr(libc, function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def version() -> int:
    """Returns the kernel's Landlock version, or 0 if it has none that is usable."""
    if sys.platform != "linux":
        return 0
    try:
        abi = _call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0
    return abi if abi >= _OLDEST_VERSION else 0


def confine(writable: Iterable[str]) -> None:
    """From now on, this process and all that it starts can change only these folders."""
    if not (abi := version()):
        return
    changes = _WRITE_FILE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if abi >= 3 else 0)
    rules = _call("syscall", _CREATE_RULESET, struct.pack("=Q", changes), 8, 0)
    for path in writable:
        folder = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", changes, folder), 0)
        os.close(folder)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
