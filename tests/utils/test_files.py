"""File permissions and atomic writes."""

import errno
import os
import stat
import struct
import sys

import pytest
from file_permissions import create_with_mode, default_umask, get_mode, posix_only  # noqa: F401

from fieldmark.utils.files import (
    ACL_ATTRIBUTE,
    OWNER_ONLY,
    create_file,
    read_permissions,
    write_atomically,
)

pytestmark = posix_only


@pytest.fixture
def other_group():
    """A group that this process can assign to its files, other than their default group."""
    groups = {os.getegid() + 1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("requires a second group")
    return min(groups)


def create_and_get_mode(path, **arguments):
    with create_file(path, **arguments) as file:
        file.write(b"content")
    assert path.read_bytes() == b"content"
    return get_mode(path)


def raise_permission_error(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize(
    ("source_mode", "expected"),
    [(0o600, 0o600), (0o640, 0o640), (0o400, 0o600), (0o444, 0o644), (0o4777, 0o644)],
)
def test_a_derived_file_is_writable_and_no_more_readable(tmp_path, source_mode, expected):
    source = create_with_mode(tmp_path / "source", source_mode)
    assert create_and_get_mode(tmp_path / "copy", sources=[source]) == expected


def test_the_umask_limits_a_derived_file_but_not_a_replacement(tmp_path):
    source = create_with_mode(tmp_path / "source", 0o664)
    os.umask(0o077)
    assert create_and_get_mode(tmp_path / "copy", sources=[source]) == 0o600
    assert create_and_get_mode(tmp_path / "new", permissions=read_permissions(source)) == 0o664


def test_the_strictest_source_applies_through_a_symlink(tmp_path):
    (tmp_path / "link").symlink_to(create_with_mode(tmp_path / "private", 0o600))
    sources = [
        create_with_mode(tmp_path / "public", 0o644),
        tmp_path / "link",
        tmp_path / "missing",
    ]
    assert create_and_get_mode(tmp_path / "copy", sources=sources) == 0o600


@pytest.mark.parametrize(("directory_mode", "expected"), [(0o700, 0o600), (0o750, 0o640)])
def test_a_private_directory_limits_only_copies_that_leave_it(tmp_path, directory_mode, expected):
    source = create_with_mode(tmp_path / "private" / "trip" / "source", 0o644)
    (tmp_path / "private").chmod(directory_mode)
    assert create_and_get_mode(tmp_path / "copy", sources=[source]) == expected
    assert create_and_get_mode(tmp_path / "private" / "copy", sources=[source]) == 0o644


@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o604, 0o600), (0o644, 0o644)])
def test_group_bits_do_not_pass_to_another_group(
    tmp_path, monkeypatch, other_group, mode, expected
):
    source = create_with_mode(tmp_path / "source", mode)
    os.chown(source, -1, other_group)
    assert create_and_get_mode(tmp_path / "copy", sources=[source]) == expected
    monkeypatch.setattr(os, "chown", raise_permission_error)
    assert create_and_get_mode(tmp_path / "new", permissions=read_permissions(source)) == expected


def test_a_replacement_keeps_the_group(tmp_path, other_group):
    original = create_with_mode(tmp_path / "old", 0o660)
    os.chown(original, -1, other_group)
    assert create_and_get_mode(tmp_path / "new", permissions=read_permissions(original)) == 0o660
    assert (tmp_path / "new").stat().st_gid == other_group


def test_a_replacement_is_private_until_it_has_its_permissions(tmp_path, monkeypatch):
    original, modes = create_with_mode(tmp_path / "old", 0o644), []
    monkeypatch.setattr(os, "chown", lambda file, *_: modes.append(os.stat(file).st_mode))
    assert create_and_get_mode(tmp_path / "new", permissions=read_permissions(original)) == 0o644
    assert set(modes) == {stat.S_IFREG | 0o600}


def test_a_file_is_created_even_if_chmod_fails(tmp_path, monkeypatch):
    original = create_with_mode(tmp_path / "old", 0o644)
    monkeypatch.setattr(os, "chmod", raise_permission_error)
    monkeypatch.setattr(os, "chown", raise_permission_error)
    assert create_and_get_mode(tmp_path / "new", permissions=read_permissions(original)) == 0o600
    assert create_and_get_mode(tmp_path / "copy", sources=[original]) == 0o644


def test_windows_gets_default_permissions(tmp_path, monkeypatch):
    original = create_with_mode(tmp_path / "old", 0o400)
    monkeypatch.setattr(sys, "platform", "win32")
    arguments = {"permissions": read_permissions(original), "sources": [original]}
    assert create_and_get_mode(tmp_path / "new", **arguments) == 0o644


def test_an_acl_mask_is_not_treated_as_group_bits(tmp_path):
    # Tag, permissions and id of: the owner, user 4242, the group, the mask and others.
    entries = [(1, 6, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    original = create_with_mode(tmp_path / "old", 0o600)
    try:
        os.setxattr(original, ACL_ATTRIBUTE, acl)
    except AttributeError, OSError:
        pytest.skip("requires POSIX ACLs")
    assert create_and_get_mode(tmp_path / "copy", sources=[original]) == 0o600
    assert create_and_get_mode(tmp_path / "new", permissions=read_permissions(original)) == 0o640
    assert os.getxattr(tmp_path / "new", ACL_ATTRIBUTE) == acl


@pytest.mark.parametrize("sync", [False, True])
def test_an_atomic_write_replaces_the_file_only_on_exit(tmp_path, monkeypatch, sync):
    path, synced_sizes = create_with_mode(tmp_path / "file", 0o644), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced_sizes.append(os.fstat(fd).st_size))
    with write_atomically(path, sync=sync, permissions=OWNER_ONLY) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), get_mode(path)) == (b"new", 0o600)
    assert list(tmp_path.iterdir()) == [path]
    assert synced_sizes == ([3] if sync else [])


def test_an_interrupted_atomic_write_leaves_only_the_original(tmp_path):
    path = create_with_mode(tmp_path / "file", 0o644)
    with pytest.raises(KeyboardInterrupt), write_atomically(path):
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_atomic_write_does_not_reuse_a_stale_temporary_file(tmp_path):
    path, stale_path = tmp_path / "file", create_with_mode(tmp_path / "stale", 0o666)
    with write_atomically(path, temporary_path=stale_path) as file:
        file.write(b"x")
    assert (path.read_bytes(), get_mode(path)) == (b"x", 0o644)
    assert list(tmp_path.iterdir()) == [path]
