"""The `lidarverse` command. A verb parses, calls one function and prints; it imports what it needs when it runs."""

import gc
import signal
import sys

import typer

from lidarverse_data.errors import InputError
from lidarverse_jax.cli import bench, drives, evaluation, models, simulate, training

app = typer.Typer(
    help="Generate, forecast and resimulate LiDAR scans with the LidarVerse world model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for verb in (
    simulate.demo,
    simulate.generate,
    simulate.forecast,
    simulate.resimulate,
    simulate.edit,
    drives.inspect,
    drives.convert,
    drives.view,
    training.prepare,
    training.train,
    evaluation.evaluate,
):
    app.command()(verb)
app.command("import")(models.import_)
app.add_typer(bench.app, name="bench")


def main() -> None:
    gc.set_threshold(1_000_000)  # tracing makes millions of small objects, and few cycles
    sys.setswitchinterval(0.0005)  # or while it does, the ray caster's thread waits 5 ms after each call of NumPy
    try:
        app(prog_name="lidarverse")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            print("Interrupted. Earlier output is as it was; train, prepare and evaluate resume.", file=sys.stderr)
        raise
