"""The verb that converts the authors' checkpoints."""

from typing import Annotated

from typer import Argument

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
