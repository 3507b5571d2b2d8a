"""Damaged and hostile files end in a result or in a message, and soon."""

import gzip
import io
import pickle
import shutil
import struct
import tarfile
import zlib

import layouts
import numpy as np
import pandas as pd
import pytest

import lidarverse_jax as lv
from lidarverse_data import archives, clouds
from lidarverse_data.readers import pickles
from lidarverse_data.summary import summarise
from lidarverse_data.tables import read_timed_poses


def mutated(data, rng):
    data, at = bytearray(data), int(rng.integers(min(len(data), rng.choice([64, 1000, 10**9]))))
    match rng.integers(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.integers(1, 20)]
        case 2:
            data[at : at + 8] = rng.choice([b"\xff" * 8, bytes(8), b"1e999 , ", b"\xff\xff\xff\x7f" * 2]).ljust(
                8, b"\0"
            )
        case _:
            data[at] = rng.integers(256)
    return bytes(data)


def own_folder(root):
    layouts.folder(root, 16)
    lv.write_drive(lv.read_drive(root), root.parent / "written")
    boxes = {"all": [{"track": 1, "size_m": [4, 2, 1], "centre_m": [5, 0, 1]}]}
    layouts.put(
        root.parent / "written/scene.json", {"boxes": boxes, "map": [{"kind": "a", "points_m": layouts.LINE_M}]}
    )
    return root.parent / "written"


SMALL = {
    **{
        name: lambda root, name=name: getattr(layouts, name)(root, columns=4)
        for name in (
            "waymo_v1",
            "waymo_v2",
            "nuscenes",
            "argoverse2",
            "pandaset",
            "rds_hq",
            "lidarverse_sample",
            "ros1",
        )
    },
    "pai": lambda root: layouts.pai(root, every=5000),
    "folder": own_folder,
}


def survives_mutations(path, files, count, seed):
    rng, refused = np.random.default_rng(seed), 0
    for number in range(count):
        whole = (file := files[number % len(files)]).read_bytes()
        packed = file.suffix == ".gz"
        file.write_bytes(gzip.compress(mutated(gzip.decompress(whole), rng), 1) if packed else mutated(whole, rng))
        try:
            drive = lv.read_drive(path)
            assert all(np.isfinite(scan.points_m).all() for scan in drive.scans())
            assert drive.poses is None or np.isfinite(drive.poses).all()
        except lv.InputError as error:
            refused += 1
            assert str(path.parent) in str(error), error
        finally:
            file.write_bytes(whole)
    assert refused > count / 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SMALL)
def test_seeded_mutations(name, count, tmp_path):
    (tmp_path / "drive").mkdir()
    path = SMALL[name](tmp_path / "drive")
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    survives_mutations(path, files, count, seed=count)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".pcd", ".ply", ".npy"])
def test_seeded_mutations_of_clouds(suffix, tmp_path):
    file, points_m = tmp_path / f"0{suffix}", np.random.default_rng(0).normal(size=(20, 3))
    np.save(file, points_m) if suffix == ".npy" else clouds.write_cloud(file, lv.Scan(points_m))
    survives_mutations(tmp_path, [file], 200, seed=1)


@pytest.mark.filterwarnings("ignore")
def test_seeded_mutations_of_kitti(samples, tmp_path):
    for name in "kitti_tracking", "kitti_odometry":
        path = shutil.copytree(samples / name, tmp_path / name, copy_function=shutil.copyfile)
        for file in path.rglob("*.txt"):
            file.write_text("\n".join(file.read_text().splitlines()[:12]))
        survives_mutations(path, sorted(path.rglob("*.txt")), 40, seed=2)


@pytest.mark.filterwarnings("ignore")
def test_wild_numbers_in_scans_get_a_summary_or_a_diagnosis(tmp_path):
    rng, file = np.random.default_rng(0), layouts.folder(tmp_path, 64) / "000001.bin"
    table = np.fromfile(file, "<f4")
    for wild in rng.bytes(table.nbytes), np.full_like(table, 7).tobytes(), (table * 1e8).tobytes():
        file.write_bytes(wild)
        assert summarise(lv.read_drive(tmp_path))["frames"] == 3


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(tmp_path):
    layouts.pandaset(tmp_path, 4)
    (tmp_path / "lidar/01.pkl.gz").write_bytes(gzip.compress(pickle.dumps(Touch(tmp_path / "touched"))))
    with pytest.raises(lv.InputError, match=r"01\.pkl\.gz asks for _?io\.open"):
        lv.read_drive(tmp_path).scan(1)
    np.save(tmp_path / "cloud.npy", np.array([Touch(tmp_path / "touched")]))
    with pytest.raises(lv.InputError, match=r"cloud\.npy"):
        lv.read_drive(tmp_path / "cloud.npy").scan(0)
    saving = b"cnumpy\nsave\n(V" + str(tmp_path / "touched").encode() + b"\nI1\ntR."  # an allowed module's function
    with pytest.raises(AttributeError):
        pickles.read_table("it", saving)
    assert not any(tmp_path.glob("touched*"))


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_pickled_table_equals_what_pandas_reads(protocol):
    table = pd.DataFrame({"a": [1.5, 2], "b": ["é", ""], "c": [3, 4], "d": [5.0, 6], "e": [True, False]})
    with pd.option_context("mode.string_storage", "python"):
        without_arrow = pd.DataFrame(table.to_dict("list"))
    for form in table, table.astype({"b": object}), without_arrow:
        found = pickles.read_table("it", pickle.dumps(form, protocol))
        assert {name: column.tolist() for name, column in found.items()} == table.to_dict("list")


def test_a_tar_is_never_unpacked(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../out.json"), io.BytesIO())
        (link := tarfile.TarInfo("link.json")).type, link.linkname = tarfile.SYMTYPE, "a.tar"
        archive.addfile(link)
    assert archives.Tar(tmp_path / "a.tar").names(".json") == ["out.json"]
    assert not (tmp_path.parent / "out.json").exists()


def test_what_is_past_a_limit_is_refused_before_it_is_unpacked(tmp_path):
    packer = zlib.compressobj(1, wbits=31)
    bomb = b"".join(packer.compress(bytes(2**24)) for _ in range(17)) + packer.flush()
    with pytest.raises(lv.InputError, match="256 MiB"):
        archives.inflated("it", bomb)
    clouds.write_cloud(file := tmp_path / "0.pcd", lv.Scan(np.ones((7, 3))))
    header = file.read_bytes().partition(b"DATA")[0]
    for data, message in (
        (file.read_bytes().replace(b" 7\n", b" 5000000\n"), "at most 4194304"),
        (header + b"DATA binary_compressed\n" + struct.pack("<II", 1, 2**31), "256 MiB"),
    ):
        file.write_bytes(data)
        with pytest.raises(lv.InputError, match=message):
            clouds.read_cloud(file)


QUARTER = "0.70710678"


@pytest.mark.parametrize(
    "text",
    [
        f"10 1 2 3 0 0 0 1\n10.1 2.5 2 3 0 0 {QUARTER} {QUARTER}",
        "\ufeff# a drive\r\n# timestamp tx ty tz qx qy qz qw\r\n"
        f"10 1 2 3 0 0 0 1\r\n\r\n10.1 2.5 2 3 0 0 {QUARTER} {QUARTER}",
        f'Monday\n"QW","QX","QY","QZ","X","Y","Z","Time"\n1,0,0,0,1,2,3,10\n{QUARTER},0,0,{QUARTER},2.5,2,3,10.1\n,,,,,,,',
        "#timestamp [ns], p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z []\n"
        f"10000000000,1,2,3,1,0,0,0\n10100000000,2.5,2,3,{QUARTER},0,0,{QUARTER}",
        "t;frame_id;x;y;z;yaw_deg\n10;map;1;2;3;0\n10,1;map;2,5;2;3;90",
        "time r11 r12 r13 x r21 r22 r23 y r31 r32 r33 z\n10 1 0 0 1 0 1 0 2 0 0 1 3\n10.1 0 -1 0 2.5 1 0 0 2 0 0 1 3",
    ],
)
def test_timed_poses_as_people_save_them(text, tmp_path):
    (tmp_path / "poses.csv").write_bytes(text.encode())
    poses, times_s = read_timed_poses(tmp_path / "poses.csv")
    np.testing.assert_allclose(poses, [layouts.pose([1, 2, 3]), layouts.pose([2.5, 2, 3], np.pi / 2)], atol=1e-7)
    np.testing.assert_allclose(times_s, [10, 10.1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3 0 0 0 1", "7 values"),
        ("#DIV/0!,1,2,3,0,0,0,1\n1,1,2,3,0,0,0,1", "Line 1"),
        ("nan 1 2 3 0 0 0 1", "not a number"),
        ("x y z yaw\n1 2 3 1", "angles with a unit"),
        ("0 1 2 3 4 5 6 7", "quaternion 1"),
        ("2 1 2 3 0 0 0 1\n1 1 2 3 0 0 0 1", "no later"),
    ],
)
def test_poses_that_could_mean_two_things_are_refused(text, message, tmp_path):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(lv.InputError, match=message):
        lv.read_poses(tmp_path / "poses.txt")


def test_poses_are_matched_by_count_or_by_time_and_never_guessed(tmp_path):
    true = lv.read_poses(layouts.folder(tmp_path, 8) / "poses.txt")
    lines = (tmp_path / "poses.txt").read_text().splitlines(keepends=True)
    (tmp_path / "poses.txt").write_text("".join(lines + lines[:1]))
    with pytest.raises(lv.InputError, match="4 rows for 3 scans"):
        lv.read_drive(tmp_path)
    (tmp_path / "poses.txt").write_text("".join(lines))
    (tmp_path / "000001.bin").unlink()
    np.testing.assert_allclose(lv.read_drive(tmp_path).poses, true[::2], atol=1e-9)

    for frame in 0, 2:
        (tmp_path / f"{frame:06d}.bin").rename(tmp_path / f"{layouts.EPOCH_S * 10**9 + frame * 10**8}.bin")
    dense = {t: layouts.vehicle_at(t) @ layouts.ROOF for t in np.arange(-0.017, 0.3, 0.02)}
    rows = [[layouts.EPOCH_S + t, *pose[:3, 3], *np.roll(layouts.wxyz(pose), -1)] for t, pose in dense.items()]
    np.savetxt(tmp_path / "poses.txt", rows)
    np.testing.assert_allclose(lv.read_drive(tmp_path).poses, true[::2], atol=1e-3)
    np.savetxt(tmp_path / "poses.txt", rows[:5])
    with pytest.raises(lv.InputError, match="5 rows for 2 scans"):
        lv.read_drive(tmp_path)
