from typing import Annotated

import typer

from tensorkind.cli.output import JsonFlag, show, show_json, write

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def list_runtimes(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List what can run here, with versions and providers; or install or test a runtime."""
    if context.invoked_subcommand:
        return
    from tensorkind.reports import runtimes
    from tensorkind.runtimes.survey import survey

    if as_json:
        show_json(runtimes.document(survey()))
    else:
        show(*runtimes.show(survey()))


@app.command()
def install(
    name: Annotated[str, typer.Argument(help="tosa (Arm's tools, from PyPI) or web (onnxruntime-web, from npm).")],
    as_json: JsonFlag = False,
) -> None:
    """Download a runtime into a folder of its own in the user's cache."""
    from tensorkind.runtimes import install as installer

    if not installer.is_installed(name):
        typer.echo(f"Installing {name} ...", err=True)
    folder = installer.install(name)
    if as_json:
        show_json({"name": name, "already_installed": folder is None, "location": folder and str(folder)})
    else:
        write(f"Installed {name} in {folder}\n" if folder else f"{name} is already installed.\n")


@app.command()
def test(
    runtime: Annotated[str, typer.Argument(help="RUNTIME[:OPTION,...], as it would follow the @.")],
    models: Annotated[list[str] | None, typer.Argument(help="Models to try, in place of the suite's own.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Test that a runtime, such as a plug-in's, keeps to the protocol."""
    from tensorkind.plugins.conformance import conformance
    from tensorkind.reports import runtimes

    trials = conformance(runtime, models or ())
    if as_json:
        show_json(runtimes.trials_document(trials))
    else:
        show(*runtimes.show_trials(trials))
    raise typer.Exit(int(any(trial.problem for trial in trials)))
