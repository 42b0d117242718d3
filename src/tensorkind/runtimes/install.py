"""The runtimes that live in the user's cache, because their dependencies clash with ours or are not Python."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from tensorkind.errors import InputError, ModelError, suggest
from tensorkind.files.atomic import atomic_folder

TOSA_TOOLS = ("tosa_reference_model", "tosa-translate", "tosa-opt", "tosa-converter-for-tflite")
WEB_PACKAGE = "onnxruntime-web"
_TOSA_RELEASES = {"tosa-tools": "2026.11.0", "tosa-converter-for-tflite": "2026.2.0"}
_WEB_RELEASE = "1.31.1"
_LINES_OF_FAILURE = 8


def _cache() -> Path:
    return platformdirs.user_cache_path("tensorkind", appauthor=False) / "runtimes"


def _tosa_folder() -> Path:
    # The converter is an extension module, built for one version of Python.
    releases = "-".join(_TOSA_RELEASES.values())
    return _cache() / f"tosa-{releases}-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"


def _web_folder() -> Path:
    return _cache() / f"web-{_WEB_RELEASE}"


def _missing(what: str, runtime: str) -> ModelError:
    return ModelError(f"{what} is not installed. Run: tensorkind runtimes install {runtime}")


@dataclass(frozen=True)
class Tool:
    command: tuple[str, ...]
    packages: Path | None  # the folder of Python packages that it came in

    def release(self, distribution: str) -> str | None:
        from importlib.metadata import distributions

        found = distributions(name=distribution, path=[str(self.packages)] if self.packages else [])
        return next((package.version for package in found), None)


def find_tosa_tool(name: str) -> Tool:
    """From the PATH, else from the cache."""
    packages: Path | None = _tosa_folder()
    if on_path := shutil.which(name):
        beside = Path(on_path).resolve().parents[1].glob("lib/python*/site-packages/tosa_tools")
        packages = next((package.parent for package in beside), None)
    # pip's launcher for a native tool starts Python first, which takes longer than most models take to run.
    if packages and (native := shutil.which(name, path=packages / "tosa_tools" / "bin")):
        return Tool((native,), packages)
    if on_path:
        return Tool((str(Path(on_path).absolute()),), packages)
    module = name.replace("-", "_")
    if packages and (packages / module).is_dir():
        start = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {module}.cli import main; main()"
        return Tool((sys.executable, "-I", "-S", "-c", start, str(packages)), packages)
    raise _missing(f"Arm's {name}", "tosa")


def find_node(program: str = "node") -> str:
    if found := shutil.which(program):
        return found
    raise ModelError(
        f"{program} is not on the PATH. Install Node.js 20 or later, then run: tensorkind runtimes install web"
    )


def find_web_package() -> Path:
    """From NODE_PATH, else from the cache."""
    listed = filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep))
    for modules in (*map(Path, listed), _web_folder() / "node_modules"):
        if (modules / WEB_PACKAGE / "package.json").is_file():
            return (modules / WEB_PACKAGE).absolute()
    raise _missing(WEB_PACKAGE, "web")


def _pip(folder: Path) -> list[str]:
    # The programs need none of their packages' dependencies, and wheels run no code when they are installed.
    flags = ["--no-deps", "--only-binary=:all:", "--no-compile", "--no-user", "--no-input", "--quiet"]
    flags.append("--disable-pip-version-check")
    pins = [f"{name}=={release}" for name, release in _TOSA_RELEASES.items()]
    return [sys.executable, "-P", "-m", "pip", "install", *flags, "--target", str(folder), *pins]


def _npm(folder: Path) -> list[str]:
    flags = [
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "--no-package-lock",
        "--no-update-notifier",
        "--loglevel=error",
    ]
    return [find_node("npm"), "install", *flags, "--prefix", str(folder), f"{WEB_PACKAGE}@{_WEB_RELEASE}"]


@dataclass(frozen=True)
class _Recipe:
    find: Callable[[], Iterable[object]]  # raises ModelError if a part is missing
    folder: Callable[[], Path]
    command: Callable[[Path], list[str]]

    def is_installed(self) -> bool:
        try:
            return all(self.find())
        except ModelError:
            return False


_RECIPES = {
    "tosa": _Recipe(lambda: map(find_tosa_tool, TOSA_TOOLS), _tosa_folder, _pip),
    "web": _Recipe(lambda: (find_node(), find_web_package()), _web_folder, _npm),
}


def is_installed(name: str) -> bool:
    return _recipe(name).is_installed()


def install(name: str) -> Path | None:
    """Downloads a runtime, and returns its new folder; or None if it can already run."""
    recipe = _recipe(name)
    if recipe.is_installed():
        return None
    from filelock import FileLock

    folder = recipe.folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        if recipe.is_installed():  # by another process, while this one waited
            return None
        for abandoned in folder.parent.glob(".*.tmp"):  # by an install that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        with atomic_folder(folder) as staged:
            done = subprocess.run(recipe.command(staged), stdin=subprocess.DEVNULL, capture_output=True, check=False)
            if done.returncode:
                words = done.stderr.decode(errors="replace").strip().splitlines()[-_LINES_OF_FAILURE:]
                raise ModelError("\n".join([f"Cannot install the {name} runtime. The installer said:", *words]))
    return folder


def _recipe(name: str) -> _Recipe:
    if name not in _RECIPES:
        raise InputError(
            f"There is no runtime {name!r} to install; expected {' or '.join(_RECIPES)}. "
            f"`tensorkind runtimes` gives the command for any other that is missing.{suggest(name, _RECIPES)}"
        )
    return _RECIPES[name]
