"""From a name, a folder or a Hugging Face repository to a model."""

import os
import re
from pathlib import Path

from lidarverse_data import folders
from lidarverse_data.errors import InputError, reading
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.weights import package, released
from lidarverse_jax.weights.package import Model

Source = str | os.PathLike[str]

_SHIPPED = {"mini": Path(__file__).parent / "mini"}
_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w.-]*))?")


def _download(repository: str, subfolder: str | None) -> Path:
    import huggingface_hub

    wanted = [released.MANIFEST, f"{released.TOKENIZER_FOLDER}/*", f"{subfolder or released.STAGE_FOLDERS[0]}/*"]
    try:
        snapshot = huggingface_hub.snapshot_download(repository, allow_patterns=[*wanted, *package.FILES])
    except Exception as error:
        raise InputError(
            f"{repository} is not a folder here, and Hugging Face did not serve it ({type(error).__name__}). Check the "
            "name and the connection; a gated repository needs its terms accepted and `hf auth login`."
        ) from error
    return Path(snapshot) / (subfolder or "")


def _folder(source: Source) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    # A mistyped local path must not be sent to the network, so the owner may not be a folder here.
    named = _REPOSITORY.fullmatch(source) if isinstance(source, str) else None
    if named and not Path(path.parts[0]).exists():
        return _download(named[1], named[2])
    raise InputError(f"No model at {source}; expected mini, raycast, a package's folder or a Hugging Face repository.")


def open_model(source: Source) -> package.Opened:
    if folders.in_bucket(source):
        return package.open_package(source)
    folder = _SHIPPED[source] if isinstance(source, str) and source in _SHIPPED else _folder(source)
    if theirs := released.find_package(folder):
        return package.Opened(*released.read_released(theirs), package.fingerprint(theirs))
    return package.open_package(folder)


def load(source: Source = "mini") -> Model:
    """Load `"mini"`, `"raycast"`, a package's folder, or a Hugging Face repository as `OWNER/NAME[/FOLDER]`.

    The authors' packages load directly too, though `import_model` makes later loads faster.
    """
    if source == "raycast":
        return Model("raycast", None, {})
    config, tensors, fingerprint, trained_on = open_model(source)
    if source not in _SHIPPED:  # building the networks takes a second, and a test does it for those
        with reading(source, "an architecture that can be built"):
            shapes = network_shapes(config)
        package.check_fit(shapes, tensors, source)
    return Model(str(source), config, package.assemble(tensors), fingerprint, trained_on=trained_on)


def import_model(source: Source, out: Source, *, overwrite: bool = False) -> None:
    """Write one of the authors' packages, with its tokenizer, as a package of ours. Memory use is bounded."""
    if not overwrite:
        folders.require_empty(Path(out))
    theirs = released.find_package(_folder(source))
    if theirs is None:
        raise InputError(
            f"{source} holds no ema_model.pt or ckpt.pt; expected the authors' release, or one of its folders such "
            f"as {released.STAGE_FOLDERS[0]}."
        )
    if released.find_package(Path(out)) == Path(out):
        raise InputError(
            f"{out} is one of the authors' packages, whose config.json would be lost. Choose another folder."
        )
    config, tensors = released.read_released(theirs)
    with folders.replacing(Path(out), package.FILES) as scratch:
        package.write_package(scratch, config, tensors)
