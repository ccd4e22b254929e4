"""The snapshot that jobs run from."""

import errno
import os
import stat

import pytest

from hpctool.payload import runtime


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_slower_installer_leaves_the_archive_that_is_in_use(workdir, monkeypatch, has_hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def overtaken():
        monkeypatch.setattr(runtime, "archive", lambda: b"first")
        runtime.install(workdir)
        return b"second"

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(runtime, "archive", overtaken)
    snapshot = runtime.install(workdir)
    archive = snapshot / runtime.ARCHIVE
    assert (archive.read_bytes(), stat.S_IMODE(archive.stat().st_mode)) == (b"first", 0o600)
    assert not list(snapshot.rglob(".*"))
