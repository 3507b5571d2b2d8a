"""The verbs that make model packages."""

from typing import Annotated

from rich.progress import TaskID
from typer import Argument, Option

import lidarverse_jax as lv
from lidarverse_jax.cli import options, output


def import_(
    source: Annotated[str, Argument(help="nvidia/lidarverse on Hugging Face, a copy of it, or one folder of either.")],
    out: options.Out,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert the authors' checkpoints to a model package."""
    with output.waiting("import"):
        lv.import_model(source, out, overwrite=overwrite)
    print(f"Wrote a model package to {out}")


def train(
    recipe: Annotated[str, Argument(help="mini, debug, or a Python file with get_config().")],
    out: options.Out,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")] = None,
) -> None:
    """Train a recipe's stages in order, or resume them."""
    import jax

    from lidarverse_jax.training import recipes, run

    resolved = recipes.load_recipe(recipe, overrides or ())
    if resolved.cpu_devices > 1:
        jax.config.update("jax_num_cpu_devices", resolved.cpu_devices)
    tasks: dict[str, TaskID] = {}
    with output.progress() as bars:

        def report(stage: str, step: int, steps: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=steps, completed=step)
            bars.update(tasks[stage], completed=step)

        package = run.train(resolved, out, report)
    print(f"Wrote a model package to {package}")
