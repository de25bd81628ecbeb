"""forbid.py CALL COMMAND...: runs it under a filter that refuses a call, as sandboxes do."""

import ctypes
import errno
import os
import struct
import sys

CALLS = {"io_uring_setup": 425, "pidfd_open": 434}
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x50000, 0x7FFF0000

if __name__ == "__main__":
    steps = [
        (LOAD_NUMBER, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, CALLS[sys.argv[1]]),
        (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program) == 0
    os.execvp(sys.argv[2], sys.argv[2:])
