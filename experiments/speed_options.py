"""What each faster setting costs in metres, on held-out procedural streets.

python experiments/speed_options.py [MODEL] > experiments/results/speed_options.json

A setting's forecast is scored against the truth, and against the forecast of the model's own settings in float32 from
the same seed. The tokenizer is also taken alone, through one round trip.
"""

import dataclasses
import json
import sys

import jax
import numpy as np

import lidarverse_jax as lv
from lidarverse_jax.bench import measure, workloads
from lidarverse_jax.evaluation.scores import range_error, range_images
from lidarverse_jax.models import codec

STREETS = range(10_000, 10_008)


def with_types(model: lv.Model, tokenizer: str = "float32", dit: str = "float32") -> lv.Model:
    c = model.config
    parts = {
        "tokenizer": dataclasses.replace(c.tokenizer, dtype=tokenizer),
        "dit": dataclasses.replace(c.dit, dtype=dit),
    }
    return dataclasses.replace(model, config=dataclasses.replace(c, **parts))


def departure(found_m: np.ndarray, expected_m: np.ndarray) -> dict[str, float]:
    gap_m = np.abs(found_m - expected_m)[(found_m > 0) & (expected_m > 0)]
    flipped = ((found_m > 0) != (expected_m > 0)).mean()
    return {"mean_m": float(gap_m.mean()), "p99_m": float(np.percentile(gap_m, 99)), "flipped_rays": float(flipped)}


def main(name: str = "mini") -> None:
    model = lv.load(name)
    sampler, streets = model.config.sampler, [lv.procedural_drive(seed, 21, model.config.sensor) for seed in STREETS]
    true_m = np.array([range_images(street) for street in streets])
    as_on_a_gpu = with_types(model, "float16", "bfloat16")
    early = dataclasses.replace(model.config, sampler=dataclasses.replace(sampler, steps=2, ladder_steps=sampler.steps))
    settings = {
        "float32": model.with_options(precision="float32"),
        "bfloat16 DiT, float16 tokenizer": as_on_a_gpu,
        "float8": as_on_a_gpu.with_options(precision="float8"),
        "2 steps": with_types(model.with_options(steps=2)),
        "2 steps of the full ladder": with_types(dataclasses.replace(model, config=early)),
        "1 step": with_types(model.with_options(steps=1)),
        f"{(sampler.frames + 1) // 2} K/V frames": with_types(model.with_options(kv_frames=(sampler.frames + 1) // 2)),
    }
    made_m = {
        label: np.array(
            [range_images(lv.forecast(variant, street, observed=9, frames="9:21", fuse=False)) for street in streets]
        )
        for label, variant in settings.items()
    }
    rows = {
        label: range_error(found_m, true_m[:, 9:])
        | departure(found_m, made_m["float32"])
        | {
            "dit_work": workloads.dit_flops_per_block(settings[label].config)
            / workloads.dit_flops_per_block(model.config)
        }
        for label, found_m in made_m.items()
    }

    def round_trips(dtype: str) -> np.ndarray:
        trip, config = jax.jit(codec.reconstruct, static_argnums=0), with_types(model, dtype).config
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            clips = ([codec.image_of(config, scan, own.sensor) for scan in own[:4].scans()] for own in streets)
            return np.array([np.multiply(*trip(config, model.networks["tokenizer"], np.array(x))) for x in clips])

    exact_m = round_trips("float32")
    rows |= {f"tokenizer in {dtype}": departure(round_trips(dtype), exact_m) for dtype in ("float16", "bfloat16")}
    print(json.dumps({"model": name, "device": measure.device_name(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
