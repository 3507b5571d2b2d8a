import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may reach the network
# Most tests run a program once or twice, so LLVM need not optimise it. Set this to 0 to test what users run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()  # workers share what they compile
    os.environ["XDG_CACHE_HOME"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    from lidarverse_jax.compiling import use_compilation_cache

    use_compilation_cache()


@pytest.fixture
def fully_optimised():
    import jax

    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(params=["this device", "accelerator"])
def each_form_of_loop(request):
    """Runs a test again with the fixed, masked form that an accelerator's loops take."""
    from lidarverse_kernels import devices

    with devices.offline_tpu() if request.param == "accelerator" else contextlib.nullcontext():
        yield


@pytest.fixture
def no_races(capfd):
    yield
    assert "RACE DETECTED" not in "".join(capfd.readouterr())  # jax 0.11.2 prints races and carries on


@pytest.fixture(scope="session")
def samples():
    if "LIDARVERSE_SAMPLES" not in os.environ:
        pytest.skip("set LIDARVERSE_SAMPLES to test on real drives")
    return Path(os.environ["LIDARVERSE_SAMPLES"])


@pytest.fixture(scope="session")
def kitti(samples):
    return samples / "kitti_raw/2011_09_26/2011_09_26_drive_0001_sync"


@pytest.fixture(scope="session")
def released():
    return Path(__file__).parent / "weights/released"


@pytest.fixture(scope="session")
def shipped():
    import lidarverse_jax as lv

    return lv.load("mini")


@pytest.fixture(scope="session")
def mini(shipped):
    """On its coarsest grid alone, which is the quickest."""
    return dataclasses.replace(shipped, config=shipped.config.grids[1])


@pytest.fixture(scope="session")
def text_encoder(mini):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(mini.config.text.encoder, "onnx/model.onnx"):
        pytest.skip("run a command with --caption once, to download the text encoder")


@pytest.fixture(scope="session")
def street():
    import lidarverse_jax as lv

    return lv.procedural_drive(3, 20, "mini32", natural=False)


@pytest.fixture
def lidarverse(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status, output and errors."""
    from lidarverse_jax.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lidarverse", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
