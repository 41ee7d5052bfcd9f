"""Makes root obey a file's permissions, as other users do."""

import ctypes
import os

_VERSION_3, _DAC_OVERRIDE, _DAC_READ_SEARCH, _FOWNER = 0x20080522, 1, 2, 3


def obey_permissions():
    """For this thread and those that it starts, for good."""
    if os.getuid():
        return
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    for index in (0, 1):  # The effective set and the permitted one.
        sets[index] &= ~(1 << _DAC_OVERRIDE | 1 << _DAC_READ_SEARCH | 1 << _FOWNER)
    assert libc.capset(header, sets) == 0
