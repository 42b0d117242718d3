"""The `tensorkind` command. Each subcommand imports what it needs when it runs, so that --help is instant."""

import atexit
import gc
import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from tensorkind.errors import Error

EXIT_TROUBLE = 2
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
# Each is a module of this package with a function `command`, or a Typer `app` if it has subcommands.
SUBCOMMANDS = ("check", "run", "diff", "convert", "inspect", "types", "runtimes")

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
    from tensorkind.cli.output import print_error

    # Unwinding, rather than dying at once, removes temporary files and stops workers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A short run is mostly imports, which idle BLAS threads and the cycle collector would slow by tenths of a second.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tensorkind")
    except (Error, OSError) as error:
        print_error(str(error))
        sys.exit(EXIT_TROUBLE)
    except MemoryError as error:
        print_error(f"Out of memory. {error}")
        sys.exit(EXIT_TROUBLE)
    except Exception as error:
        # Python would exit with 1, which scripts read as "the models differ".
        if os.environ.get("TENSORKIND_TRACEBACK"):
            raise
        print_error(f"Internal error: {error!r}. Please report it; TENSORKIND_TRACEBACK=1 shows where it arose.")
        sys.exit(EXIT_TROUBLE)
