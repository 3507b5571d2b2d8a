"""From each window's scores, scan by scan, to a table with intervals over the windows."""

import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from lidarverse_jax.evaluation.metrics import birds_eye, features
from lidarverse_jax.evaluation.scores import VARIANTS

Tally = Mapping[str, np.ndarray]  # of one window: under ROW/FIGURE, a value for each scan, or NaN
Table = dict[str, dict[str, Any]]

_ROWS = ("repeat", "raycast", "model", "fused", "predicted", "real")
_CUT = ("l1_m", "returned", "chamfer_m2", "occ_l1_m", "occ_absrel", "inner_chamfer_m2")
_RESAMPLES = 200


def packed(frames: Iterable[Mapping[str, Mapping[str, Any]]]) -> bytes:
    columns: dict[str, dict[int, Any]] = {}
    for count, rows in enumerate(frames, 1):
        for name, value in ((f"{row}/{figure}", x) for row, own in rows.items() for figure, x in own.items()):
            columns.setdefault(name, {})[count - 1] = value
    arrays: Any = {name: [own.get(number, np.nan) for number in range(count)] for name, own in columns.items()}
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def unpacked(data: bytes) -> Tally:
    """Arrays are inflated only when they are asked for, so a large set's histograms are held one row at a time."""
    return np.load(io.BytesIO(data))


def _column(windows: Sequence[Tally], name: str) -> np.ndarray | None:
    """By window and scan."""
    found = [window.get(name) for window in windows]
    like = next((own for own in found if own is not None), None)
    return (
        None
        if like is None
        else np.array([np.full(like.shape, np.nan) if own is None else own for own in found], float)
    )


def mean_with_interval(values: np.ndarray) -> tuple[float, list[float] | None]:
    """Scans count equally. The interval is Student's, at 95%, over the windows' means."""
    means = np.nanmean(values, axis=1)
    mean, means = float(np.nanmean(values)), means[~np.isnan(means)]
    if len(means) < 2 or not np.isfinite(mean):
        return mean, None
    half = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    return mean, [float(mean - half), float(mean + half)]


def _pooled(figure: Callable[..., float], *sums: np.ndarray) -> tuple[float, list[float] | None]:
    """A figure of totals over the windows. Its deviation is that when the windows are drawn anew."""
    value, count = figure(*(own.sum(axis=0) for own in sums)), len(sums[0])
    if count < 2 or not np.isfinite(value):
        return value, None
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    spread = np.nanstd([figure(*(np.tensordot(draw, own, 1) for own in sums)) for draw in draws])
    half = stats.t.ppf(0.975, count - 1) * spread * np.sqrt(count / (count - 1))
    return value, [float(value - half), float(value + half)]


def _jsd(made: np.ndarray, true: np.ndarray) -> float:
    return birds_eye.jsd([made], [true])


def _ratio(above: np.ndarray, below: np.ndarray) -> float:
    return float(above / below)


def _row(
    windows: Sequence[Tally], row: str, cuts: Mapping[str, np.ndarray], *, paired: bool
) -> dict[str, tuple[float, Any]]:
    found, columns = {}, {figure: _column(windows, f"{row}/{figure}") for figure in (*VARIANTS, "supported", "boxes")}
    for figure, values in columns.items():
        if values is not None and figure in VARIANTS:
            found[figure] = (int(values.sum()), None) if figure == "empty_scans" else mean_with_interval(values)
            found |= {
                f"{figure}@{cut}": mean_with_interval(values[:, own]) for cut, own in cuts.items() if figure in _CUT
            }
    if row == "real":
        return found
    if columns["boxes"] is not None and np.nansum(columns["boxes"]):
        found["support_recall"] = _pooled(_ratio, *(np.nansum(columns[n], axis=1) for n in ("supported", "boxes")))  # type: ignore[arg-type]
    for name in ("ctc1", "ctc4") if columns["ctc1_m2"] is not None else ():
        sums = (np.nansum(_column(windows, f"{own}/{name}_m2"), axis=1) for own in (row, "real"))  # type: ignore[arg-type]
        found[f"{name}_ratio"] = _pooled(_ratio, *sums)
    made, true = ([window[f"{own}/histogram"] for window in windows] for own in (row, "real"))
    parts: dict[str, Any] = {"": slice(None)} | ({} if paired else {f"@{cut}": own for cut, own in cuts.items()})
    for suffix, own in parts.items():
        found[f"jsd{suffix}"] = _pooled(
            _jsd, *(np.array([one[own].sum(axis=0) for one in side]) for side in (made, true))
        )
    found["mmd"] = birds_eye.mmd(list(itertools.chain(*made)), list(itertools.chain(*true))), None
    if f"{row}/features" in windows[0]:
        vectors = (np.concatenate([window[f"{own}/features"] for window in windows]) for own in (row, "real"))
        found["frechet"] = features.frechet_distance(*vectors), None
    return found


def _curve(windows: Sequence[Tally], row: str, *, paired: bool) -> dict[str, list[float]]:
    if paired:
        figures = ("l1_m", "chamfer_m2", "returned")
        return {name: np.nanmean(_column(windows, f"{row}/{name}"), axis=0).tolist() for name in figures}  # type: ignore[arg-type]
    made, true = (sum(window[f"{own}/histogram"].astype(np.int64) for window in windows) for own in (row, "real"))
    return {"jsd": list(map(_jsd, made, true))}  # type: ignore[arg-type]


def tabled(windows: Sequence[Tally], cuts: Mapping[str, np.ndarray], *, paired: bool = True) -> dict[str, Any]:
    names, cuts = [row for row in _ROWS if f"{row}/histogram" in windows[0]], {k: v for k, v in cuts.items() if v.any()}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a figure that no scan has is NaN
        rows = {row: own for row in names if (own := _row(windows, row, cuts, paired=paired))}
        curves = {row: _curve(windows, row, paired=paired) for row in names if row != "real"}
    order = {figure: number for number, figure in enumerate(VARIANTS)}
    rows = {
        row: dict(sorted(own.items(), key=lambda item: order[item[0].partition("@")[0]])) for row, own in rows.items()
    }
    used = {figure.partition("@")[0] for own in rows.values() for figure in own}
    return {
        "rows": {row: {figure: value for figure, (value, _) in own.items()} for row, own in rows.items()},
        "intervals": {row: {figure: ends for figure, (_, ends) in own.items() if ends} for row, own in rows.items()},
        "curves": curves,
        "variants": {figure: text for figure, text in VARIANTS.items() if figure in used},
    }
