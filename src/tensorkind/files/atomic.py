"""Outputs that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tensorkind.errors import FileError

PathLike = str | os.PathLike[str]
_TEMPORARY = ".tensorkind-{}.tmp"


def require_writable(path: PathLike, *, folder: bool = False) -> None:
    """Raises FileError now if a file, or a folder, could not be put at `path` later."""
    with _naming(path):
        target = Path(path).expanduser().resolve()
        if target.exists() and not (target.is_dir() if folder else target.is_file()):
            found = "a folder" if target.is_dir() else "a file" if target.is_file() else "not a regular file"
            raise FileError(f"Cannot write {'the folder ' * folder}{path}: it is {found}.")
        if not os.access(target if target.is_dir() else target.parent, os.W_OK):
            raise PermissionError("its folder is not writable")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends without an error. A link is written through."""
    require_writable(path)
    with _naming(path):
        target = Path(path).expanduser().resolve()
        temporary = _temporary_in(target.parent)
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                yield file
            if target.exists():
                _sync(temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: PathLike, *, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """An empty folder whose entries appear in `path` when the block ends without an error.

    If `path` exists, its files stay unless a new one has the same name or they match a glob in `replaces`.
    """
    require_writable(path, folder=True)
    with _naming(path):
        target = Path(path).expanduser().resolve()
        temporary = _temporary_in(target if target.exists() else target.parent)
        try:
            temporary.mkdir()
            yield temporary
            for leftover in list(temporary.glob(_TEMPORARY.format("*"))):  # of a worker that was killed
                leftover.unlink()
            if temporary.parent == target:
                _merge(temporary, target, replaces)
            else:
                temporary.rename(target)
        except FileError as error:
            if isinstance(error.__cause__, OSError) and temporary.name in str(error):
                raise error.__cause__ from None
            raise
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def _merge(staged: Path, target: Path, replaces: Iterable[str]) -> None:
    new = sorted(file.relative_to(staged) for file in staged.rglob("*") if file.is_file())
    stale = {file.relative_to(target) for pattern in replaces for file in target.glob(pattern)}
    old = [name for name in stale.union(new) if (target / name).is_file() and name.parts[0] != staged.name]
    for name in new if old else ():
        _sync(staged / name)
    # Old files are set aside rather than overwritten, so that an interruption can put them back.
    moves = [(target / name, _temporary_in(staged)) for name in old] + [(staged / name, target / name) for name in new]
    started = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                destination.rename(source)
        raise


def _sync(path: Path) -> None:
    """A rename can reach the disk before the data does, and a power cut would then lose the old file and the new."""
    # Windows syncs only a file that is open for writing; elsewhere the file may be read-only by now.
    with path.open("r+b" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())


def _temporary_in(folder: Path) -> Path:
    return folder / _TEMPORARY.format(os.urandom(8).hex())


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    """Reports a full disk or a missing folder under the output's name, not the temporary one."""
    try:
        yield
    except OSError as error:
        parent = Path(path).expanduser().parent
        cause = (error.strerror or str(error)) if parent.is_dir() else f"the folder {parent} does not exist"
        raise FileError(f"Cannot write {path}: {cause}.") from error
