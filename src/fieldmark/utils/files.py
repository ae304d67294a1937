"""Atomic writes, and file creation that never exposes data to additional accounts.

Access is checked when a file is opened, so a file is restricted from its creation on. Windows has
no mode bits: there, a new file inherits the ACL of its directory.
"""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_
from pathlib import Path
from typing import BinaryIO

AnyPath = str | os.PathLike[str]

DEFAULT_FILE_MODE = 0o666  # before the umask
PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700
ACL_ATTRIBUTE = "system.posix_acl_access"


@dataclass(frozen=True)
class Permissions:
    """Who may access a file or directory. With an `acl`, the group bits are the ACL's mask."""

    mode: int
    user_id: int
    group_id: int
    acl: bytes | None = None

    def get_mode_for_group(self, group_id: int | None) -> int:
        """Return the widest mode that admits no further account to a file of `group_id`."""
        if group_id == self.group_id and self.acl is None:
            return self.mode
        common_bits = self.mode >> 3 & self.mode & 0o7
        return self.mode & ~0o077 | common_bits << 3 | common_bits

    def restrict_to(self, limit: Permissions) -> Permissions:
        """Return these permissions without the accounts that `limit` does not allow to read."""
        limit_mode = limit.get_mode_for_group(None if self.acl else self.group_id)
        denied_bits = sum(bits for bits in (0o070, 0o007) if not limit_mode & bits & 0o044)
        # Setting an ACL sets the mode too, so a restricted mode cannot keep it.
        if self.mode & denied_bits:
            mode = self.get_mode_for_group(self.group_id) & ~denied_bits
            return replace(self, mode=mode, acl=None)
        return self


OWNER_ONLY = Permissions(PRIVATE_FILE_MODE, user_id=-1, group_id=-1)  # -1 keeps the current id


@contextmanager
def write_atomically(
    path: Path,
    *,
    temporary_path: Path | None = None,
    sync: bool = False,
    permissions: Permissions | None = None,
    sources: Iterable[Path] = (),
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, and is deleted on failure.

    Args:
        path: The destination. A symlink there is replaced, not followed.
        temporary_path: On the same file system. A stale file there is deleted first. The default
            is `.NAME.XXXXXXXX.part` beside `path`, with 8 random hex digits.
        sync: Flush to disk before the rename, so that a power failure cannot truncate `path`.
        permissions: As for `create_file`.
        sources: As for `create_file`.
    """
    temporary_path = temporary_path or path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    temporary_path.unlink(missing_ok=True)
    try:
        with create_file(temporary_path, sources=sources, permissions=permissions) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def read_permissions(path: Path | None) -> Permissions | None:
    """Return the permissions of `path`, or None if it does not exist or the system has none."""
    if path is None or sys.platform == "win32":
        return None
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    acl = None
    if sys.platform == "linux":
        with suppress(OSError):
            acl = os.getxattr(path, ACL_ATTRIBUTE)
    # A directory's setgid bit decides the group of its files. A file's would grant privileges.
    mode = stat.S_IMODE(status.st_mode) if stat.S_ISDIR(status.st_mode) else status.st_mode & 0o777
    return Permissions(mode, status.st_uid, status.st_gid, acl)


def apply_permissions(target: Path | int, permissions: Permissions | None) -> None:
    """Apply `permissions` to a path or file descriptor, as far as the system allows.

    If the group cannot be set, the mode is reduced so that the actual group gains nothing.
    """
    if permissions is None or sys.platform == "win32":
        return
    with suppress(OSError):
        os.chown(target, -1, permissions.group_id)
    with suppress(OSError):
        os.chown(target, permissions.user_id, -1)  # allowed to root, who would lock the owner out
    group_id = os.stat(target).st_gid
    if sys.platform == "linux":
        with suppress(OSError):
            if permissions.acl and group_id == permissions.group_id:
                os.setxattr(target, ACL_ATTRIBUTE, permissions.acl)
                return
        with suppress(OSError):
            os.removexattr(target, ACL_ATTRIBUTE)  # inherited from the directory
    with suppress(OSError):
        os.chmod(target, permissions.get_mode_for_group(group_id))


def create_file(
    path: Path, *, sources: Iterable[Path] = (), permissions: Permissions | None = None
) -> BinaryIO:
    """Create `path` and open it for writing.

    Args:
        path: Must not exist.
        sources: Files that its content derives from. It is readable only by accounts that can
            read all of those that exist. It is writable by its owner, never executable, and
            subject to the umask.
        permissions: Those of a file that it will replace. They take precedence over `sources`.

    Raises:
        FileExistsError: If `path` exists.
    """
    if permissions:
        file = _create_with_mode(path, PRIVATE_FILE_MODE)
        apply_permissions(file.fileno(), permissions)
        return file
    limits = _read_limits(sources, path.parent)

    def compute_mode(group_id: int | None) -> int:
        modes = (limit.get_mode_for_group(group_id) for limit in limits)
        return reduce(and_, modes, DEFAULT_FILE_MODE) | PRIVATE_FILE_MODE

    # The file system chooses the group, so that is known only once a file exists.
    safe_mode = compute_mode(None)
    file = _create_with_mode(path, safe_mode)
    if (mode := compute_mode(os.fstat(file.fileno()).st_gid)) == safe_mode:
        return file
    file.close()
    path.unlink()  # unlike chmod, creating it again applies the umask
    return _create_with_mode(path, mode)


def create_if_missing(path: Path, *, sources: Iterable[Path]) -> bool:
    """Create an empty file as `create_file` does. Return False if `path` exists."""
    if not os.path.lexists(path):
        with suppress(FileExistsError):
            create_file(path, sources=sources).close()
            return True
    return False


def _create_with_mode(path: Path, mode: int) -> BinaryIO:
    """Create `path`, which must not exist, with `mode` less the umask, and open it for writing."""
    return open(path, "xb", opener=partial(os.open, mode=mode))


def _read_limits(sources: Iterable[Path], output_directory: Path) -> set[Permissions]:
    """Return the permissions of `sources`, and of their ancestors that the output is not in."""
    files = {source.resolve() for source in sources}
    destination = output_directory.resolve()
    directories = {parent for file in files for parent in file.parents}
    directories -= {destination, *destination.parents}
    limits = set(filter(None, map(read_permissions, files)))
    for directory in filter(None, map(read_permissions, directories)):
        # A directory's execute bit gives access to its files.
        limits.add(replace(directory, mode=(directory.mode & 0o111) * 0o6))
    return limits
