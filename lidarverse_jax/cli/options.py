"""Arguments that several verbs share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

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
Steps = Annotated[int | None, Option(help="Denoising steps, if not the model's own.")]
Guidance = Annotated[float | None, Option(help="Guidance on the map or, without one, on the geometry; 1 is none.")]
NoFuse = Annotated[bool, Option("--no-fuse", help="Write the model's scans alone, with no measured points mixed in.")]
KvFrames = Annotated[int | None, Option(help="How many frames the DiT attends back to, if not the model's own number.")]
Precision = Annotated[
    Literal["default", "float32", "float8"] | None,
    Option(help="float8 is faster on an H100, and less exact; float32 is the reverse."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
