"""The `tensorkind` command. Each subcommand imports what it needs when it runs, so that --help is instant."""

import atexit
import gc
import os
import signal
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from tensorkind.errors import Error

EXIT_DIFFERENT, EXIT_TROUBLE = 1, 2
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
# Each is a module of this package with a function `command`, or a Typer `app` if it has subcommands.
SUBCOMMANDS = ("check", "repair", "run", "diff", "convert", "inspect", "types", "runtimes")

app = typer.Typer(
    help="Do two models compute the same thing, and if not, which operator is at fault?",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in SUBCOMMANDS:
    module = import_module(f"tensorkind.cli.{name}")
    if hasattr(module, "app"):
        app.add_typer(module.app, name=name)
    else:
        app.command(name)(module.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tensorkind {version('tensorkind')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _unwind)
    # A short run is mostly imports, which idle BLAS threads and the cycle collector would slow by tenths of a second.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tensorkind")
    except SystemExit as stop:
        is_failure = stop.code == EXIT_DIFFERENT or isinstance(stop.code, str)  # a message means status 1 too
        if not is_failure or isinstance(stop.__context__, typer.Exit):
            raise
        # No command asked for this status. Typer gives it for an EOFError and a broken pipe.
        error = stop.__context__ or stop
        _fail(error.__cause__ or error)
    except BaseException as error:  # a panic in a Rust library is no Exception
        _fail(error)


def _unwind(number: int, _frame: object) -> None:
    """Unwinding, rather than dying at once, removes temporary files and stops workers."""
    signal.signal(number, lambda *_: None)  # a closing terminal sends SIGHUP twice
    sys.exit(128 + number)


def _fail(error: BaseException) -> NoReturn:
    """Python would exit with 1, which scripts read as "they differ"."""
    from tensorkind.cli.output import print_error

    try:
        if isinstance(error, Error | OSError):
            print_error(str(error))
        elif isinstance(error, MemoryError):
            print_error(f"Out of memory. {error}")
        elif os.environ.get("TENSORKIND_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        else:
            print_error(f"Internal error: {error!r}. Please report it; TENSORKIND_TRACEBACK=1 shows where it arose.")
    finally:
        sys.exit(EXIT_TROUBLE)
