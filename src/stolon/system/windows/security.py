"""Who may change a file, by its access control list."""

import ctypes
from ctypes import byref, c_uint8, c_uint16, c_uint32, c_void_p, c_wchar_p
from functools import cache
from msvcrt import get_osfhandle
from pathlib import Path

from stolon.system.windows.api import ADVAPI32, attempt, call

_SE_FILE_OBJECT, _OWNER_AND_DACL = 1, 1 | 4
_TOKEN_QUERY, _TOKEN_USER, _THIS_PROCESS = 8, 1, -1
_DENYING_ENTRIES, _INHERIT_ONLY = (1, 6, 10, 12), 8
# Writing, appending, deleting it or a file in it, changing its list or its owner, and two generic rights.
_CHANGING = 0x2 | 0x4 | 0x10000 | 0x40 | 0x40000 | 0x80000 | 1 << 30 | 1 << 28
# The system, administrators, the service that installs Windows, and two names for the owner.
_PRIVILEGED = {
    "S-1-5-18",
    "S-1-5-32-544",
    "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464",
    "S-1-3-0",
    "S-1-3-4",
}


class _Entry(ctypes.Structure):
    """An `ACCESS_ALLOWED_ACE`, up to its SID."""

    _fields_ = (("kind", c_uint8), ("flags", c_uint8), ("size", c_uint16), ("rights", c_uint32))


def others_can_write(file: Path | int) -> bool:
    """Whether anyone but this user and the administrators can. They can where no list is kept, as on FAT."""
    owner, entries, descriptor = c_void_p(), c_void_p(), c_void_p()
    asked = _SE_FILE_OBJECT, _OWNER_AND_DACL, byref(owner), None, byref(entries), None, byref(descriptor)
    if isinstance(file, int):
        status = attempt("GetSecurityInfo", get_osfhandle(file), *asked, library=ADVAPI32)
    else:
        status = attempt("GetNamedSecurityInfoW", str(file), *asked, library=ADVAPI32)
    if status:
        raise ctypes.WinError(status)
    try:
        if not owner.value or not entries.value:
            return True
        return not {_text(owner.value), *_writers(entries.value)} <= {_this_user(), *_PRIVILEGED}
    finally:
        attempt("LocalFree", descriptor)


def _writers(entries: int) -> list[str]:
    found, address = [], c_void_p()
    for number in range(c_uint16.from_address(entries + 4).value):
        call("GetAce", entries, number, byref(address), library=ADVAPI32)
        entry = _Entry.from_address(start := address.value or 0)
        if (
            entry.kind not in _DENYING_ENTRIES
            and not entry.flags & _INHERIT_ONLY
            and entry.rights & _CHANGING
        ):
            found.append("unknown" if entry.kind else _text(start + ctypes.sizeof(entry)))
    return found


@cache
def _this_user() -> str:
    token, user = c_void_p(), (c_void_p * 16)()
    call("OpenProcessToken", _THIS_PROCESS, _TOKEN_QUERY, byref(token), library=ADVAPI32)
    try:
        size = ctypes.sizeof(user)
        call("GetTokenInformation", token, _TOKEN_USER, user, size, byref(c_uint32()), library=ADVAPI32)
        return _text(user[0])
    finally:
        call("CloseHandle", token)


def _text(sid: int) -> str:
    call("ConvertSidToStringSidW", sid, byref(text := c_wchar_p()), library=ADVAPI32)
    try:
        return text.value or ""
    finally:
        attempt("LocalFree", text)
