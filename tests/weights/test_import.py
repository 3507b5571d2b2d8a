import hashlib
import io
import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import huggingface_hub
import jax
import jax.numpy as jnp
import make_released
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_jax.models.config import RELEASED_CONVENTIONS
from lidarverse_jax.weights import package
from lidarverse_jax.weights.torch_archive import read_torch_archive

STUDENT = "lidarverse-sfdmd-pai"


@pytest.fixture
def copy(released, tmp_path):
    return shutil.copytree(released, tmp_path / "release")


def replace_checkpoint(folder, data):
    """With hashes to match, so that the fault lies deeper."""
    (folder / "ema_model.pt").write_bytes(data)
    (folder.parent / "pai_manifest.json").unlink()
    description = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(description | {"sha256": hashlib.sha256(data).hexdigest()}))


def rezipped(file, change):
    out = io.BytesIO()
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return out.getvalue()


@pytest.mark.parametrize(("name", "dtype"), [("sfdmd", np.float32), ("causal", np.float32), ("bidir", jnp.bfloat16)])
def test_archives_give_what_was_saved(released, name, dtype):
    tensors = read_torch_archive(released / f"lidarverse-{name}-pai/ema_model.pt")["model"]
    for key, shape in make_released.shapes("dit").items():
        np.testing.assert_array_equal(tensors[key].read(), make_released.values(key, shape).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("folder", "steps", "visibility", "frames", "voxel_m"),
    [
        ("", 2, "causal", 5, 2.0),
        ("lidarverse-causal-pai", 35, "causal", 21, 0.15),
        ("lidarverse-bidir-pai", 35, "bidirectional", 6, 0.15),
    ],
)
def test_import_equals_direct_loading(released, tmp_path, folder, steps, visibility, frames, voxel_m):
    lv.import_model(released / folder, tmp_path)
    ours, theirs = lv.load(tmp_path), lv.load(released / folder)
    assert ours.config == theirs.config
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours.networks, theirs.networks)
    sampler = ours.config.sampler
    assert (sampler.steps, sampler.visibility, sampler.frames, ours.config.cache.voxel_m) == (
        steps,
        visibility,
        frames,
        voxel_m,
    )
    assert ours.config.conventions == RELEASED_CONVENTIONS
    expected = make_released.values("net.blocks.1.mlp.layer1.weight", (128, 32)).T.astype(jnp.bfloat16)
    np.testing.assert_array_equal(ours.networks["dit"]["params"]["blocks"]["mlp_up"]["kernel"][1], expected)


def test_the_tokenizer_alone(released, tmp_path):
    lv.import_model(released / "lidarverse-tokenizer-pai", tmp_path)
    model = lv.load(tmp_path)
    np.testing.assert_allclose(model.networks["tokenizer"]["tables"]["latent_mean"], [0.1, -0.2])
    with pytest.raises(lv.InputError, match="no DiT"):
        lv.Simulator(model)


def test_import_and_simulation_load_no_optional_library(released, tmp_path):
    blocked = "torch", "tensorflow", "grain", "ml_collections", "tensorboardX", "pypcd4", "trimesh", "huggingface_hub"
    code = f"""
import sys, lidarverse_jax as lv
lv.import_model({str(released)!r}, {str(tmp_path)!r})
lv.Simulator(lv.load({str(tmp_path)!r})).reset(0)
sys.exit(" ".join(sys.modules.keys() & {blocked}) or 0)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_writing_holds_one_shard_at_a_time(released, tmp_path, monkeypatch):
    monkeypatch.setattr(package, "SHARD_BYTES", 2**20)
    config = lv.load(released).config
    tracemalloc.start()
    package.write_package(
        tmp_path, config, {str(i): package.Tensor((2**17,), lambda: np.ones(2**17, np.float32)) for i in range(64)}
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > 32 * 2**20


@pytest.mark.parametrize(
    ("source", "visibility"),
    [("nvidia/lidarverse", "causal"), ("nvidia/lidarverse/lidarverse-bidir-pai", "bidirectional")],
)
def test_a_hub_repository_gives_one_stage_and_the_tokenizer(released, tmp_path, monkeypatch, source, visibility):
    def download(repository, allow_patterns):
        assert repository == "nvidia/lidarverse"
        for name in huggingface_hub.utils.filter_repo_objects(files_in(released), allow_patterns=allow_patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).symlink_to(released / name)  # as in the hub's cache
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert lv.load(source).config.sampler.visibility == visibility
    assert len(list(tmp_path.glob("*/ema_model.pt"))) == 1


def test_a_pickle_that_names_anything_else_is_refused_unrun(copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    payload = pickle.dumps({"model": Trap()})
    replace_checkpoint(
        copy / STUDENT,
        rezipped(copy / STUDENT / "ema_model.pt", lambda n, data: payload if n.endswith(".pkl") else data),
    )
    with pytest.raises(lv.InputError, match="only tensors"):
        lv.load(copy)
    assert not (tmp_path / "ran").exists()


FAULTS = {
    "truncated or altered": lambda f: (f / "ema_model.pt").write_bytes((f / "ema_model.pt").read_bytes()[:-100]),
    "not a zip": lambda f: replace_checkpoint(f, (f / "ema_model.pt").read_bytes()[:20_000]),
    "outside its storage": lambda f: replace_checkpoint(
        f, rezipped(f / "ema_model.pt", lambda n, d: d[:8] if "/data/" in n else d)
    ),
    "do not fit": lambda f: replace_checkpoint(
        f, rezipped(f / "ema_model.pt", lambda n, d: d.replace(b"t_embedding_norm", b"t_embedding_nurm"))
    ),
    "without its tokenizer": lambda f: shutil.rmtree(f.parent / "lidarverse-tokenizer-pai"),
    "config.json is missing": lambda f: (f / "config.json").unlink(),
    "expected 000000": lambda f: (f.parent / "pai_manifest.json").write_text(
        json.dumps({"packages": {"stage3": {"directory": f.name, "files": {"ema_model.pt": {"sha256": "0" * 64}}}}})
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_damaged_release_gets_one_message_and_leaves_earlier_output_alone(copy, tmp_path, lidarverse, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("earlier")
    FAULTS[message](copy / STUDENT)
    status, _, errors = lidarverse("import", copy, "--out", tmp_path / "out", "--overwrite")
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert files_in(tmp_path / "out") == {"config.json": b"earlier"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "Upgrade"),
        ('"depth": 2', '"depth": 3', "do not fit"),
        ('"depth": 2', '"depht": 2', "Did you mean 'model.dit.depth'"),
        ('"depth": 2', '"depth": "two"', "expected int"),
        ('"columns": 80', '"columns": 81', "multiples of 16"),
        ('.safetensors": "', '.safetensors": "0', "truncated or altered"),
    ],
)
def test_a_package_that_does_not_fit(released, tmp_path, old, new, message):
    lv.import_model(released, tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(old, new))
    with pytest.raises(lv.InputError, match=message):
        lv.load(tmp_path)
