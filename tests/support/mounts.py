"""Bucket mounts, imitated in this process by the errors that each documents."""

import builtins
import errno
import fcntl
import os
from unittest import mock

MOUNTS = ("gcsfuse", "mountpoint-s3")


def imitate(kind, is_on_it):
    """gcsfuse renames no folder and links nothing. mountpoint-s3 also renames no file, has no locks, and writes
    each file once, from its start to its end."""

    def refusing(module, name, code, applies=lambda *_, **__: True):
        real = getattr(module, name)

        def call(target, *rest, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.path.abspath(target)
            if is_on_it(path) and applies(target, *rest, **options):
                raise OSError(code, os.strerror(code), path)
            return real(target, *rest, **options)

        mock.patch.object(module, name, call).start()

    refusing(os, "link", errno.EPERM)
    for name in ("replace", "rename"):
        if kind == "gcsfuse":
            refusing(os, name, errno.EMFILE, lambda path, *_: os.path.isdir(path) and os.listdir(path))
        else:
            refusing(os, name, errno.ENOSYS)
    if kind == "mountpoint-s3":
        refusing(os, "pwrite", errno.EINVAL, lambda descriptor, _, offset: offset != os.fstat(descriptor).st_size)
        refusing(os, "open", errno.EPERM, lambda path, flags, *_, **__: flags & 3 and os.path.isfile(path))
        refusing(builtins, "open", errno.EPERM, lambda path, mode="r", *_, **__: _rewrites(path, mode))
        for name in ("lockf", "flock"):
            refusing(fcntl, name, errno.ENOSYS)


def _rewrites(path, mode):
    return not isinstance(path, int) and set(mode) & set("wa+") and os.path.isfile(path)
