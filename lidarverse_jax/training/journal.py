"""What a run tells of itself: `metrics.jsonl`, TensorBoard's events and pictures. Only the first host writes."""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath
from PIL import Image

from lidarverse_data.folders import in_bucket, write_whole
from lidarverse_jax.training import hosts

_UPLOAD_S = 60


class Journal:
    """Steps count over all the stages of a run. A log that cannot be written never stops the training.

    A bucket's files cannot be appended to, so they are written locally and copied there from time to time.
    """

    def __init__(self, root: epath.Path, step: int) -> None:
        """Forgets what an interrupted run logged after `step`, a half-written line included."""
        self._root, self._scratch = root, tempfile.TemporaryDirectory() if in_bucket(root) else None
        self._local = Path(self._scratch.name if self._scratch else root)
        self._lines: list[str] = []
        self._events: Any = None
        self._whole, self._warned, self._uploaded_s = False, False, time.monotonic()
        if not hosts.is_first():
            return
        if (earlier := root / "metrics.jsonl").exists():
            self._lines = [f"{x}\n" for x in earlier.read_text().split("\n")[:-1] if json.loads(x)["step"] <= step]
        from tensorboardX.event_file_writer import EventsWriter  # unlike SummaryWriter, it has no thread that can die
        from tensorboardX.proto.event_pb2 import SessionLog

        with self._guarded():
            self._write_lines()
            (self._local / "tensorboard").mkdir(exist_ok=True)
            self._events = EventsWriter(str(self._local / "tensorboard" / "events"), f".{time.time_ns()}")
            self._event(step + 1, session_log=SessionLog(status=SessionLog.START))  # TensorBoard forgets from here on

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                hosts.note(f"The logs in {self._root} cannot be written ({error}). Training goes on.")
            self._warned = True

    def _write_lines(self) -> None:
        """The newest line or, if one has been missed, all."""
        path, whole, self._whole = self._local / "metrics.jsonl", self._whole, False
        if whole:
            with path.open("a") as file:
                file.write(self._lines[-1])
        else:
            write_whole(path, "".join(self._lines).encode())
        self._whole = True

    def _event(self, step: int, values: list[dict[str, Any]] | None = None, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self._events:
            summary: dict[str, Any] = {"summary": {"value": values}} if values else {}
            self._events.write_event(Event(wall_time=time.time(), step=step, **summary, **fields))
            self._events.flush()

    def write(self, step: int, stage: str, values: dict[str, Any], picture: Image.Image | None = None) -> None:
        if not hosts.is_first():
            return
        self._lines.append(json.dumps({"step": step, **values, "stage": stage}) + "\n")
        with self._guarded():
            self._write_lines()
            shown: list[dict[str, Any]] = [
                {"tag": f"{stage}/{name}", "simple_value": x} for name, x in values.items() if isinstance(x, float)
            ]
            if picture:
                picture.save(png := io.BytesIO(), "png")
                (self._local / "samples").mkdir(exist_ok=True)
                (self._local / "samples" / f"{step:08d}.png").write_bytes(png.getvalue())
                image = {"height": picture.height, "width": picture.width, "encoded_image_string": png.getvalue()}
                shown.append({"tag": f"{stage}/samples", "image": image})
            self._event(step, shown)
        if time.monotonic() > self._uploaded_s + _UPLOAD_S:
            self.upload()

    def upload(self) -> None:
        self._uploaded_s = time.monotonic()
        with self._guarded():
            for path in [path for path in self._local.rglob("*") if path.is_file()] if self._scratch else ():
                target = self._root / path.relative_to(self._local).as_posix()
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(path.read_bytes())
                if path.suffix == ".png":
                    path.unlink()

    def close(self) -> None:
        if self._events:
            with self._guarded():
                self._events.close()
        self.upload()
        if self._scratch:
            self._scratch.cleanup()
