"""Where hpctool keeps things, and how it writes them: privately and all at once."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from xdg_base_dirs import xdg_state_home


def home() -> Path:
    """The folder of everything that hpctool stores for this user. It may not exist yet."""
    chosen = os.environ.get("HPCTOOL_HOME")
    return Path(chosen).expanduser().absolute() if chosen else xdg_state_home() / "hpctool"


def shipped(name: str) -> Path:
    """The `templates` or `jobs` folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "data" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name


def private_dir(path: Path) -> Path:
    """Create `path` and its missing parents with mode 0700, whatever the umask."""
    if not path.is_dir():
        private_dir(path.parent)
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
            path.chmod(0o700)
    return path


def write_private(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    """Replace `path` atomically, so that a reader on another node never sees half of it."""
    _write(path, content, mode, os.replace)


def write_once(path: Path, content: str | bytes) -> None:
    """The same, but of several writers the first wins: its file may be in use already."""
    _write(path, content, 0o600, _move_unless_present)


def _write(path: Path, content: str | bytes, mode: int, move: Callable[[Path, Path], None]) -> None:
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
        move(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _move_unless_present(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:  # Some file systems have no hard links.
        if not path.exists():
            draft.replace(path)
    draft.unlink(missing_ok=True)


def first_foreign(paths: Iterable[Path]) -> Path | None:
    """The first that exists and belongs to another user, other than root."""
    for path in paths:
        with suppress(OSError):
            if path.stat().st_uid not in (os.getuid(), 0):
                return path
    return None
