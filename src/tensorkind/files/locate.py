"""From the name that a user or a file gives to a path on this machine."""

import os
import re
from pathlib import Path, PureWindowsPath

from tensorkind.errors import FileError, suggest

HUB_SCHEME = "hf://"
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_REPOSITORIES = ("models--", "datasets--", "spaces--", "kernels--")


def locate(path: str | os.PathLike[str]) -> Path:
    """The existing file or folder that `path` names. hf://OWNER/REPO/PATH is fetched into the hub's cache."""
    text = os.fspath(path)
    # pathlib folds the scheme's two slashes into one.
    if text.startswith(HUB_SCHEME[:-1]):
        return _download(HUB_SCHEME + text.removeprefix(HUB_SCHEME[:-1]).lstrip("/"))
    local = Path(text).expanduser()
    if not text or not local.exists():
        siblings = [entry.name for entry in local.parent.glob("*")] if local.parent.is_dir() else []
        raise FileError(f"{text or 'An empty path'} does not exist.{suggest(local.name, siblings[:2000])}")
    if not (local.is_file() or local.is_dir()):
        raise FileError(f"{text} is a pipe or a device; expected a regular file. Save it to one first.")
    return local


def locate_tensors(path: str | os.PathLike[str]) -> Path:
    """As `locate`, and hf://OWNER/REPO alone names that repository's checkpoint."""
    repository = re.fullmatch(r"hf:/+((?!datasets/|spaces/)[^/]+/[^/]+)/?", os.fspath(path))
    if not repository:
        return locate(path)
    errors = []
    for name in _CHECKPOINTS:
        try:
            return _download(f"{HUB_SCHEME}{repository[1]}/{name}")
        except FileError as error:
            errors.append(error)
    raise FileError(f"{path} names no file, and none of {', '.join(_CHECKPOINTS)} was found there. {errors[0]}")


def inside(folder: str | os.PathLike[str], relative: str, *, owner: str | os.PathLike[str]) -> Path:
    """The file that `owner` refers to as `relative`, which must exist and may not lie outside `folder`."""
    folder = Path(folder)
    if not _hub_snapshot(folder) and _hub_snapshot(folder.resolve()):  # a link to one
        folder = folder.resolve()
    written = PureWindowsPath(relative)  # reads both kinds of separator, and drive letters
    refusal = FileError(f"{owner} refers to {relative!r}, which is outside its folder; only files inside are read.")
    if written.anchor or ".." in written.parts or not written.parts or "\0" in relative:
        raise refusal
    path = folder.joinpath(*written.parts)
    homes = [folder.resolve()]
    if snapshot := _hub_snapshot(folder):
        repository = snapshot.parent.parent
        # Each file of a snapshot is a link to a blob, which may itself be a link to a store shared by the whole cache.
        homes += [(repository / "blobs").resolve(), (repository.parent / "blobs").resolve()]
        if not path.exists():
            within = path.absolute().relative_to(snapshot).as_posix()
            _download(f"{HUB_SCHEME}{repository.name.replace('--', '/')}@{snapshot.name}/{within}")
    if not any(Path(os.path.realpath(path)).is_relative_to(home) for home in homes):
        raise refusal
    if not path.is_file():
        raise FileError(f"{owner} refers to {relative!r}, which is missing from {folder}.")
    return path


def _hub_snapshot(folder: Path) -> Path | None:
    """The root of the cached hub snapshot that `folder` is in: CACHE/TYPE--OWNER--REPO/snapshots/COMMIT."""
    for candidate in (folder.absolute(), *folder.absolute().parents):
        if candidate.parent.name == "snapshots" and candidate.parent.parent.name.startswith(_REPOSITORIES):
            return candidate
    return None


def _download(url: str) -> Path:
    from huggingface_hub import hf_hub_download, parse_hf_uri

    expected = "expected hf://[TYPE/]OWNER/REPO[@REVISION]/PATH"
    try:
        place = parse_hf_uri(url)
    except ValueError as error:
        raise FileError(f"{str(error).rstrip('.')}; {expected}.") from None
    if not (place.is_repo and place.path_in_repo):
        raise FileError(f"{url} names no file of a repository; {expected}.")
    try:
        return Path(hf_hub_download(place.id, place.path_in_repo, repo_type=place.type, revision=place.revision))
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        reason = " ".join(str(error).split())
        raise FileError(f"Cannot fetch {url} from the Hugging Face hub: {reason}") from error
