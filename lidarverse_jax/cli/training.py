"""The verbs that make training sets, and train."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import TaskID
from typer import Argument, Option

from lidarverse_data.errors import InputError
from lidarverse_jax.cli import options, output


def prepare(
    paths: Annotated[list[Path], Argument(metavar="DRIVE...", help="Drives, or folders that hold many.")],
    out: Annotated[str, Option("--out", metavar="DIR", help="The set's folder.")],
    validation: Annotated[list[Path] | None, Option(metavar="DRIVE", help="Drives to validate on; repeat it.")] = None,
    validation_share: Annotated[
        float, Option(min=0, max=0.5, help="Without --validation, hold out this share of the drives, rounded down.")
    ] = 0.05,
    workers: Annotated[int | None, Option(min=1, help="Processes; by default one for each core.")] = None,
    beam: Annotated[
        str | None, Option(metavar="OPTIONS", help="Run on Apache Beam with these options, as --runner=DirectRunner.")
    ] = None,
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write drives as a training set for train --set data=DIR, or go on with one that was interrupted."""
    from lidarverse_data import preparing
    from lidarverse_data.readers import find_drives

    kept, held_out = (
        [found for path in own for found in find_drives(path.absolute(), drive, topic)]
        for own in (paths, validation or ())
    )
    splits = preparing.split_by_drive(kept, held_out, validation_share)
    with output.progress() as bars:
        task = bars.add_task("drives", total=sum(map(len, splits.values())))
        runner = preparing.on_beam(shlex.split(beam)) if beam is not None else preparing.on_processes(workers)
        made = preparing.prepare(splits, out, runner, overwrite=overwrite, report=lambda: bars.advance(task))
    for remark in made.remarks:
        print(remark, file=sys.stderr)
    print(f"Wrote {made.scans} scans of {made.drives} drives to {out}")


def _own_set(values: dict[str, Any], paths: list[Path], out: str) -> str:
    from etils import epath

    from lidarverse_jax.training import recipes, record

    recipes.resolve(values)  # a wrong setting or folder is found before the drives are read
    record.require_own(epath.Path(out))
    prepare(paths, folder := str(epath.Path(out, record.OWN_SET)))
    return folder


def train(
    recipe: Annotated[str, Argument(help="debug, mini, paper, finetune, ..., or a Python file with get_config().")],
    paths: Annotated[
        list[Path] | None, Argument(metavar="[DRIVE...]", help="Drives to train on, in place of a prepared set.")
    ] = None,
    out: Annotated[
        str | None, Option("--out", metavar="DIR", help="The run's folder, which may be in a bucket.")
    ] = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")] = None,
    retune: Annotated[bool, Option("--retune", help="Resume with another seed, or other optimiser numbers.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print parameters, FLOPs and memory.")] = False,
    devices: Annotated[int | None, Option(help="For a dry run: how many, if more than the mesh names.")] = None,
    compile_step: Annotated[
        bool, Option("--compile", help="For a dry run: compile for H100s, for all memory.")
    ] = False,
    as_json: options.Json = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Join the other hosts of a Slurm job or a TPU pod.")
    ] = False,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Join by hand: the first host's address.")
    ] = None,
    processes: Annotated[int | None, Option(min=1, help="With --coordinator: how many there are.")] = None,
    process_id: Annotated[int | None, Option(min=0, help="With --coordinator: this one's number, from 0.")] = None,
) -> None:
    """Train a recipe's stages in order, or resume them."""
    import jax

    from lidarverse_jax.compiling import keep_freed_memory, use_compilation_cache
    from lidarverse_jax.training import hosts, recipes

    values = recipes.recipe_values(recipe, overrides or ())
    if dry_run:
        from lidarverse_jax.training import dry_run as planning

        with output.waiting("dry run"):
            rows = planning.dry_run(recipes.resolve(values), devices, compile_step=compile_step)
        return output.results("One H100 of the mesh" if compile_step else "One device of the mesh", rows, as_json)
    if devices or compile_step or as_json:
        raise InputError("--devices, --compile and --json are for a dry run. Add --dry-run, or leave them out.")
    if not out:
        raise InputError("No --out is given; expected the run's folder. Add it, or --dry-run.")
    if isinstance(count := values.get("cpu_devices"), int) and count > 1:
        jax.config.update("jax_num_cpu_devices", count)
        keep_freed_memory()
    joins = distributed or (coordinator, processes, process_id) != (None, None, None)
    if paths and (joins or values.get("data")):
        raise InputError(
            "Drives are given with data, or with several hosts. Run lidarverse prepare, and set data alone."
        )
    if joins:
        hosts.join(coordinator, processes, process_id)
    if paths:
        values["data"] = _own_set(values, paths, out)

    from lidarverse_jax.training import loop, run

    use_compilation_cache()
    tasks: dict[str, TaskID] = {}
    with output.progress() as bars:

        def report(stage: str, step: int, steps: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=steps, completed=step, visible=hosts.is_first())
            bars.update(tasks[stage], completed=step)

        try:
            package = run.train(recipes.resolve(values), out, report, retune=retune)
        except loop.Stopped as stop:
            print(stop, file=sys.stderr)
            raise typer.Exit(128 + stop.signal) from stop
    if hosts.is_first():
        print(f"Wrote a model package to {package}")
