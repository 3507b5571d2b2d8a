"""Arguments that several verbs share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

import lidarverse_jax as lv

_SELECTION = "A:B (B excluded), a list as 0,4,9, or a count"

DrivePath = Annotated[Path, Argument(metavar="DRIVE", help="A dataset's folder, a bag, or a folder of scans.")]
DriveName = Annotated[str | None, Option("--drive", help="Which drive, in a folder that holds several.")]
Topic = Annotated[str | None, Option("--topic", help="Which sensor: a bag's topic, or one of a merged cloud.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output in that folder.")]
Format = Annotated[Literal["bin", "pcd", "ply"], Option("--format", help="The type of the scan files.")]
Frames = Annotated[str, Option(metavar="SEL", help=f"The frames to write: {_SELECTION}.")]
Observed = Annotated[str, Option(metavar="SEL", help=f"The only scans that are read: {_SELECTION}.")]
PosesFile = Annotated[
    Path | None, Option(metavar="FILE", help="Poses for those frames, in the drive's world: KITTI, TUM or CSV.")
]
ModelName = Annotated[str, Option("--model", help="mini, raycast, a package's folder or a Hugging Face repository.")]
Seed = Annotated[int, Option(help="The same seed gives the same scans.")]
SensorName = Annotated[
    str | None, Option("--sensor", metavar="NAME|FILE", help="The output's sensor, if not the drive's own.")
]
NoFuse = Annotated[bool, Option("--no-fuse", help="Write the model's scans alone, with no measured points mixed in.")]
Steps = Annotated[int | None, Option(help="Denoising steps, if not the model's own.")]
KvFrames = Annotated[int | None, Option(help="How many frames the DiT attends back to, if not the model's own number.")]
Precision = Annotated[
    Literal["default", "float32", "float8"] | None,
    Option(help="float8 is faster on an H100, and less exact; float32 is the reverse."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


class Sampling(NamedTuple):
    """Which model, and how it is sampled."""

    model: ModelName = "mini"
    steps: Steps = None
    guidance: Annotated[
        float | None, Option(help="Guidance on the map or, without one, on the geometry; 1 is none.")
    ] = None
    kv_frames: KvFrames = None
    precision: Precision = None
    text_guidance: Annotated[float | None, Option(help="Guidance on the caption; 1 is none.")] = None
    context_noise: Annotated[float | None, Option(help="Noise on earlier frames and the geometry, from 0.")] = None
    reinjection: Annotated[float | None, Option(help="Noise added at fine detail, before each step.")] = None

    def load(self) -> Any:
        lv.use_compilation_cache()
        settings = self._asdict()
        return lv.load(settings.pop("model")).with_options(**settings)


def grouped(verb: Callable[..., None]) -> Callable[..., None]:
    """Show the fields of each parameter that is a `NamedTuple` as options of their own."""
    own = inspect.signature(verb).parameters
    groups = {name: type(p.default) for name, p in own.items() if hasattr(p.default, "_fields")}

    @functools.wraps(verb)
    def flat(**given: Any) -> None:
        made = {name: kind(*(given.pop(field) for field in kind._fields)) for name, kind in groups.items()}
        verb(**given, **made)

    fields = [p for kind in groups.values() for p in inspect.signature(kind).parameters.values()]
    shown = [p for name, p in own.items() if name not in groups] + fields
    vars(flat)["__signature__"], flat.__annotations__ = inspect.Signature(shown), {p.name: p.annotation for p in shown}
    return flat
