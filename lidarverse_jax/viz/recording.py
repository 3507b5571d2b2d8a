"""Drives as a Rerun recording: points, boxes, map, path and range image on one timeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from lidarverse_data.calibration import sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, optional
from lidarverse_jax.viz import colours
from lidarverse_jax.viz.colours import PALETTE, Colouring
from lidarverse_jax.viz.preview import viewable

_RANGE_IMAGE = 1024, 128  # pixels


def _layout(rr: Any, titles: list[str]) -> Any:
    view = rr.blueprint

    def column(number: int, title: str) -> Any:
        root, dark = f"drive{number}", PALETTE[colours.BACKGROUND].tolist()
        eye = view.EyeControls3D(position=(-22, 0, 16), look_target=(6, 0, 0), eye_up=(0, 0, 1))
        # Its origin is the vehicle, so that the eye goes along.
        street = view.Spatial3DView(
            origin=f"{root}/world/sensor/vehicle",
            contents=f"{root}/world/**",
            name=title,
            background=dark,
            line_grid=False,
            eye_controls=eye,
        )
        return view.Vertical(street, view.Spatial2DView(origin=f"{root}/range", name="range"), row_shares=[4, 1])

    columns = view.Horizontal(*(column(*each) for each in enumerate(titles)))
    return view.Blueprint(columns, view.TimePanel(state="collapsed", timeline="frame", fps=10), collapse_panels=True)


def _log(rr: Any, stream: Any, root: str, drive: Drive, origin_m: np.ndarray, colouring: Colouring) -> None:
    """`origin_m` is taken from every place, since Rerun's float32 cannot hold UTM coordinates."""
    (stored, measured), world = viewable(drive), f"{root}/world"
    forward = Rotation.from_euler("z", sensor_of(stored).forward_deg, degrees=True).as_matrix()
    stream.log(f"{world}/sensor/vehicle", rr.Transform3D(mat3x3=forward), rr.ViewCoordinates.FLU, static=True)
    if stored.poses is not None:
        path = rr.LineStrips3D([stored.poses[:, :3, 3] - origin_m], colors=PALETTE[colours.TEXT])
        stream.log(f"{world}/path", path, static=True)
        if stored.map:
            lines = rr.LineStrips3D([line_m - origin_m for line_m in stored.map.lines_m], colors=PALETTE[colours.MAP])
            stream.log(f"{world}/map", lines, static=True)
    for position, frame in enumerate(stored.frames):
        stream.set_time("frame", sequence=frame)
        if stored.poses is not None:
            pose = stored.poses[position]
            stream.log(f"{world}/sensor", rr.Transform3D(translation=pose[:3, 3] - origin_m, mat3x3=pose[:3, :3]))
            for boxes in (stored.boxes or ())[position : position + 1]:
                shown = rr.Boxes3D(
                    sizes=boxes.size_m,
                    centers=boxes.world_from_box[:, :3, 3] - origin_m,
                    quaternions=Rotation.from_matrix(boxes.world_from_box[:, :3, :3]).as_quat(),
                    labels=[f"{label} {track}" for label, track in zip(boxes.label, boxes.track, strict=True)],
                    show_labels=False,
                    colors=PALETTE[colours.BOX],
                )
                stream.log(f"{world}/boxes", shown)
        scan = stored.scan(frame)
        colour = PALETTE[colours.point_colours(stored, scan, colouring)]
        stream.log(f"{world}/sensor/points", rr.Points3D(scan.points_m, colors=colour, radii=rr.Radius.ui_points(1)))
        picture = colours.scan_picture(measured, measured.scan(frame), _RANGE_IMAGE)
        stream.log(f"{root}/range", rr.Image(np.array(picture.convert("RGB"))))


def write_recording(drives: Mapping[str, Drive], path: Path, colouring: Colouring = "height") -> None:
    """Drives by title, side by side."""
    rr = optional("rerun", "view", "A recording, or the viewer,")
    origin_m = next((drive.poses[0, :3, 3] for drive in drives.values() if drive.poses is not None), np.zeros(3))
    try:
        with rr.RecordingStream("lidarverse") as stream:
            stream.save(path, default_blueprint=_layout(rr, list(drives)))
            for number, drive in enumerate(drives.values()):
                _log(rr, stream, f"drive{number}", drive, origin_m, colouring)
                for frame in {frame for other in drives.values() for frame in other.frames} - set(drive.frames):
                    stream.set_time("frame", sequence=frame)  # or an earlier scan would stay in view
                    for name in "range", "world/sensor/points", "world/boxes":
                        stream.log(f"drive{number}/{name}", rr.Clear(recursive=False))
    except RuntimeError as error:  # all that Rerun says of a write that failed
        raise InputError(f"Rerun could not write {path.name} ({error}). Check that the disk has room.") from error
