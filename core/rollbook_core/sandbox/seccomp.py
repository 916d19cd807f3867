"""The system calls that sandboxed code may not make, as a classic BPF program for the kernel.

Namespaces hide the machine, but leave three gaps. Processes of one user can read and steer each
other, which would let a solution reach its checker. Some kinds of memory count towards no limit.
And keyrings, and sockets such as vsock, belong to no namespace.
"""

import errno
import platform
import struct

from rollbook_core.sandbox.base import SandboxError

# The column of `_NUMBERS`, and the kernel's AUDIT_ARCH value.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_REFUSED = {
    # Other processes.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "perf_event_open": (298, 241),
    # Memory that outlasts its mapping.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    # Descriptors in flight, which are counted for each user, and so for all sandboxes together.
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    # The host's keys and log.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    # New privileges, and ways round this filter.
    "unshare": (272, 97),
    "setns": (308, 268),
    "bpf": (321, 280),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_NUMBERS = _REFUSED | {
    "clone": (56, 220),
    "clone3": (435, 435),
    "mmap": (9, 222),
    "prlimit64": (302, 261),
    "socket": (41, 198),
}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_X32_CALLS, _CLONE_NEWUSER, _SHARED_ANONYMOUS, _AF_UNIX, _ALL = 2**30, 2**28, 0x21, 1, 2**32 - 1


def seccomp_filter() -> bytes:
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise SandboxError(
            f"The sandbox runs on x86_64 and aarch64, and this machine is {machine}. "
            "Set sandbox.url to a SandboxFusion server."
        )
    column, architecture = _ARCHITECTURES[machine]
    number = {name: numbers[column] for name, numbers in _NUMBERS.items()}
    refuse = _FAIL | errno.EPERM
    program = [
        _step(_LOAD, _ARCHITECTURE_AT),
        _step(_IF_EQUAL, architecture, skip_if_true=1),
        _step(_RETURN, _KILL),
        _step(_LOAD, _NUMBER_AT),
        _step(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1),
        _step(_RETURN, _KILL),
        *(_always(number[name], refuse) for name in _REFUSED),
        # A filter cannot read clone3's flags. Told that it is missing, libc uses clone.
        _always(number["clone3"], _FAIL | errno.ENOSYS),
        _by_argument(number["clone"], 0, _CLONE_NEWUSER, _CLONE_NEWUSER, refuse, _ALLOW),
        _by_argument(number["mmap"], 3, _SHARED_ANONYMOUS, _SHARED_ANONYMOUS, refuse, _ALLOW),
        _by_argument(number["prlimit64"], 0, _ALL, 0, _ALLOW, refuse),  # pid 0 is the caller
        _by_argument(number["socket"], 0, _ALL, _AF_UNIX, _ALLOW, refuse),
        _step(_RETURN, _ALLOW),
    ]
    return b"".join(program)


def _step(operation: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_true, skip_if_false, value)


def _always(call: int, action: int) -> bytes:
    return _step(_IF_EQUAL, call, skip_if_false=1) + _step(_RETURN, action)


def _by_argument(call: int, index: int, mask: int, value: int, then: int, otherwise: int) -> bytes:
    """Choose by whether the low half of an argument, under a mask, has a value."""
    steps = [
        _step(_LOAD, _ARGUMENTS_AT + 8 * index),
        _step(_AND, mask),
        _step(_IF_EQUAL, value, skip_if_false=1),
        _step(_RETURN, then),
        _step(_RETURN, otherwise),
    ]
    return _step(_IF_EQUAL, call, skip_if_false=len(steps)) + b"".join(steps)
