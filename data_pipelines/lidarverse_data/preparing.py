"""From many drives to a training set: the splits, the work that is left, and the index."""

import contextlib
import hashlib
import io
import json
import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from etils import epath

from lidarverse_data.errors import InputError, optional, reading
from lidarverse_data.folders import PARTIAL, sole_writer, write_whole
from lidarverse_data.readers.files import Source
from lidarverse_data.records import Job, features, write_shard
from lidarverse_data.training_set import FORMAT_VERSION, INDEX, offline_tfds

Splits = Mapping[str, Sequence[Source]]
Runner = Callable[[list[Job], Callable[[], None]], None]  # does the jobs, and may report each

_PLAN = "preparing.json"


class Prepared(NamedTuple):
    drives: int
    scans: int
    remarks: list[str]  # what was left out or estimated


def _identity(source: Source) -> str:
    return f"{source.path.resolve()}:{source.name}:{source.topic or ''}"


def split_by_drive(train: Sequence[Source], validation: Sequence[Source] = (), share: float = 0.0) -> Splits:
    """Drives named for validation are taken out of training. Else a share is held out, by their names' hashes."""
    kept, held_out = ({_identity(source): source for source in own} for own in (train, validation))
    if not held_out:
        ranked = sorted(kept, key=lambda key: hashlib.sha256(kept[key].name.encode()).digest())
        held_out = {key: kept[key] for key in ranked[: int(share * len(kept))]}
    if not (rest := [source for key, source in kept.items() if key not in held_out]):
        raise InputError("Every drive is given to validate on; expected others to train on.")
    return {"train": rest} | ({"validation": list(held_out.values())} if held_out else {})


def on_processes(workers: int | None = None) -> Runner:
    def run(jobs: list[Job], report: Callable[[], None]) -> None:
        count = min(workers or os.cpu_count() or 1, len(jobs))
        fresh = multiprocessing.get_context("spawn")
        pool = futures.ProcessPoolExecutor(count, fresh) if count > 1 else None
        try:
            for _ in (pool.map if pool else map)(write_shard, jobs):
                report()
        except futures.BrokenExecutor as error:
            raise InputError("A worker died, perhaps for want of memory. Resume with fewer --workers.") from error
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)

    return run


def on_beam(options: Sequence[str]) -> Runner:
    """The workers need this package, and must see the drives and the set at the same paths."""
    beam = optional("apache_beam", "beam", "--beam")

    def run(jobs: list[Job], report: Callable[[], None]) -> None:
        with beam.Pipeline(options=beam.options.pipeline_options.PipelineOptions(list(options))) as pipeline:
            _ = pipeline | beam.Create(jobs) | beam.Map(write_shard)

    return run


def _stored(path: epath.Path) -> Any:
    with reading(path, "JSON"):
        return json.loads(path.read_bytes()) if path.exists() else None


def _claim(out: epath.Path, splits: Splits, overwrite: bool) -> str:
    """The folder of the records. A set that is replaced keeps its own until the new one is whole."""
    drives = {split: [_identity(source) for source in sources] for split, sources in splits.items()}
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; expected a folder to write into. Choose another path.")
    plan, index = _stored(out / _PLAN), _stored(out / INDEX)
    is_finished = plan and index and plan["records"] == index["records"]
    if plan and plan["drives"] == drives and not (overwrite and is_finished):
        return plan["records"]
    if not overwrite and out.exists() and (found := [p.name for p in out.iterdir() if not p.name.startswith(".")]):
        raise InputError(
            f"{out} already holds {'a set of other drives' if plan else min(found)}; expected an empty folder. "
            "Choose another, or pass --overwrite."
        )
    records = next(name for n in range(1, 10**6) if not (out / (name := f"records-{n}")).exists())
    out.mkdir(parents=True, exist_ok=True)
    write_whole(out / _PLAN, json.dumps({"records": records, "drives": drives}, indent=1).encode())
    if plan and not is_finished:
        _remove_records(out, plan)
    return records


def _remove_records(out: epath.Path, described: dict[str, Any]) -> None:
    if (name := str(described["records"])).removeprefix("records-").isdecimal() and (out / name).exists():
        (out / name).rmtree()


def _write_tfds_metadata(folder: epath.Path, lengths: Mapping[str, list[int]]) -> None:
    tfds = offline_tfds()
    infos = [tfds.core.SplitInfo(split, shard_lengths=own, num_bytes=0) for split, own in lengths.items()]
    with contextlib.redirect_stdout(io.StringIO()):
        tfds.folder_dataset.write_metadata(
            data_dir=folder, features=features(), split_infos=infos, version="1.0.0", check_data=False
        )


def _prepare(splits: Splits, out: epath.Path, runner: Runner, overwrite: bool, report: Callable[[], None]) -> Prepared:
    folder = out / (records := _claim(out, splits, overwrite))
    (folder / "drives").mkdir(parents=True, exist_ok=True)
    jobs = {
        split: [
            Job(source, str(folder / f"scans-{split}.array_record-{n:05d}-of-{len(own):05d}"))
            for n, source in enumerate(own)
        ]
        for split, own in splits.items()
    }
    every, earlier = [job for own in jobs.values() for job in own], _stored(out / INDEX)
    left = [job for job in every if (_stored(job.receipt) or {"left_out": True})["left_out"]]
    remarks = [f"{len(every) - len(left)} drives were done before; --overwrite reads them again."] * (left != every)
    for _ in range(len(every) - len(left)):
        report()
    if left and earlier and earlier["records"] == records:
        (out / INDEX).unlink()  # it must never describe shards that have changed
    for job in left:
        job.receipt.unlink(missing_ok=True)
    if left:
        runner(left, report)

    receipts = {job: _stored(job.receipt) for job in every}
    remarks += [f"{job.source}: {note}" for job in every for note in receipts[job]["notes"]]
    left_out = [error for job in every for error in receipts[job]["left_out"]]
    lengths = {split: [sum(receipts[job]["runs"]) for job in own] for split, own in jobs.items()}
    for split, own in lengths.items():
        if not any(own):
            cause = next((error for job in jobs[split] for error in receipts[job]["left_out"]), "")
            raise InputError(f"No scan is left for the {split} split. {cause}")
    _write_tfds_metadata(folder, lengths)
    sensor_of = {job: json.dumps(receipts[job]["sensor"]) for job in every if receipts[job]["runs"]}
    sensors = {text: number for number, text in enumerate(dict.fromkeys(sensor_of.values()))}

    def runs(job: Job) -> list[dict[str, Any]]:
        return [
            {"drive": job.source.label, "sensor": sensors[sensor_of[job]], "scans": n} for n in receipts[job]["runs"]
        ]

    index = {
        "format_version": FORMAT_VERSION,
        "records": records,
        "sha256": hashlib.sha256("".join(receipts[job]["sha256"] for job in every).encode()).hexdigest(),
        "sensors": list(map(json.loads, sensors)),
        "splits": {split: [run for job in own for run in runs(job)] for split, own in jobs.items()},
        "left_out": left_out,
    }
    write_whole(out / INDEX, json.dumps(index, indent=1).encode() + b"\n")
    for path in [path for path in folder.iterdir() if path.name.startswith(PARTIAL)]:
        path.unlink()
    if earlier and earlier["records"] != records:
        _remove_records(out, earlier)
    return Prepared(len(sensor_of), sum(map(sum, lengths.values())), remarks + left_out)


def prepare(
    splits: Splits,
    out: epath.PathLike,
    runner: Runner = on_processes(1),  # noqa: B008
    *,
    overwrite: bool = False,
    report: Callable[[], None] = lambda: None,
) -> Prepared:
    """Write a training set. Called again, it does only the drives that are not done, or that lost a file."""
    with sole_writer(folder := epath.Path(out).expanduser().resolve()):
        return _prepare(splits, folder, runner, overwrite, report)
