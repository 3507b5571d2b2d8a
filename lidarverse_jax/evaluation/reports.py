"""A table of scores as JSON, as Markdown and as a plot."""

import io
import json
import math
import re
from typing import Any

from etils import epath

from lidarverse_data.folders import write_whole

Report = dict[str, Any]
FILES = ("scores.json", "scores.md", "scores.png")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(report: Report, indent: int | None = None) -> str:
    return json.dumps(_finite(report), indent=indent, ensure_ascii=False)


def heading(report: Report) -> str:
    protocol = report.get("protocol", {})
    settings = "".join(
        f", {name} {protocol[name]}" for name in ("observed", "frames", "condition") if protocol.get(name)
    )
    what = f"{protocol['name']}{settings}, by {report['model']['name']}: " if protocol else ""
    seen = f" The model was trained on {', '.join(report['trained_on'])}." if report.get("trained_on") else ""
    extent = (
        report.get("extent")
        or f"{report['scans']} scans in {report['windows']} windows of {', '.join(report['sensors'])}"
    )
    return f"{what}{report['split']}; {extent}.{seen}"


def cells(report: Report) -> dict[str, dict[str, str]]:
    """Each value, with half its interval."""

    def cell(value: float, ends: list[float] | None) -> str:
        return f"{value:.3g}" + (f" ±{(ends[1] - ends[0]) / 2:.2g}" if ends else "")

    rows = report["rows"].items()
    return {row: {name: cell(x, report["intervals"][row].get(name)) for name, x in own.items()} for row, own in rows}


def as_markdown(report: Report) -> str:
    rows = cells(report)
    lines = [["Figure", *rows, "Variant"], ["---"] * (len(rows) + 2)]
    for figure in dict.fromkeys(figure for own in rows.values() for figure in own):
        lines.append(
            [f"`{figure}`", *(own.get(figure, "") for own in rows.values()), report["variants"].get(figure, "")]
        )
    title = re.sub(r"([\\`*_<>\[\]|#&!])", r"\\\1", " ".join(heading(report).split()))
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def as_plot(report: Report) -> bytes:
    from matplotlib.figure import Figure

    figures = list(next(iter(report["curves"].values())))
    plot = Figure((1 + 4 * len(figures), 3.6), layout="constrained")
    for axes, figure in zip(plot.subplots(1, len(figures), squeeze=False)[0], figures, strict=True):
        for row, curves in report["curves"].items():
            axes.plot(report["frames"], curves[figure], "--" if row == "fused" else "-", marker=".", label=row)
        axes.set(xlabel="frame", title=figure, ylim=(0, None))
        axes.grid(alpha=0.3)
    axes.legend()
    plot.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()


def write_report(report: Report, out: epath.PathLike) -> None:
    epath.Path(out).mkdir(parents=True, exist_ok=True)
    makers = (lambda own: as_json(own, 1).encode(), lambda own: as_markdown(own).encode(), as_plot)
    for name, make in zip(FILES if "curves" in report else FILES[:2], makers, strict=False):
        write_whole(epath.Path(out) / name, make(report))
