"""Endless drives, saved states and batches of streams."""

import dataclasses

import jax
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import compilations, on_cpu_devices, poses_ahead, scan_bytes
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.simulation import course
from lidarverse_kernels import devices


def controls(street, start, stop):
    return lv.Controls(street.poses[start:stop], street.boxes[start:stop], street.map)


def alike(found, expected):
    assert found.frames == expected.frames
    assert (np.abs(range_images(found) - range_images(expected)) > 0.05).mean() < 0.003


@pytest.mark.slow
def test_a_drive_far_longer_than_the_cache_goes_on_with_no_recompilation(mini):
    simulator, poses = lv.Simulator(mini), poses_ahead(1 + 4 * 100, 25.0)
    state, _ = simulator.step(simulator.reset(0), lv.Controls(poses[:1]), donate=True)
    store = state.device.world.voxels.store  # all but 16 chunks are taken up by a place far behind
    store = store._replace(
        filled=store.filled.at[16:].set(8192), bounds_m=store.bounds_m.at[16:].set([-900, 0, 800, 0])
    )
    world = state.device.world._replace(voxels=state.device.world.voxels._replace(store=store))
    state = state._replace(device=state.device._replace(world=world))
    with compilations() as compiled:
        for first in range(1, len(poses), 4):
            given = lv.Controls(poses[first : first + 4], motion=poses_ahead(4, 0.0))
            state, scans = simulator.step(state, given, donate=True)
    assert compiled == []
    assert len(scans.scan(400)) > 4000
    assert np.abs(state.course.origin_m - poses[-1, :3, 3]).max() < 600
    assert (np.asarray(state.device.world.voxels.store.filled) == 8192).sum() < 112


def test_a_moving_origin_changes_no_scan(mini, street, monkeypatch):
    def run():
        return lv.forecast(mini, street, observed=9, frames="9:17", fuse=False)

    expected = run()
    monkeypatch.setattr(course, "_ORIGIN_LAG_M", 0.5)
    found = run()
    assert scan_bytes(found) != scan_bytes(expected)
    assert np.abs(range_images(found) - range_images(expected)).mean() < 0.05


def test_the_sink_follows_at_its_distance(mini, street):
    def run(distance):
        conventions = dataclasses.replace(mini.config.conventions, sink_distance=distance)
        model = dataclasses.replace(mini, config=dataclasses.replace(mini.config, conventions=conventions))
        return scan_bytes(lv.generate(model, street, frames=13))

    near, far = run(8), run(12)
    assert near[:9] == far[:9]
    assert near[9] != far[9]


@pytest.mark.slow
def test_an_accelerators_form_of_the_step_gives_the_same_scans(released, street):
    def run():
        simulator = lv.Simulator(lv.load(released).with_options(precision="float32"), cache_voxels=2**15, max_boxes=64)
        return simulator.step(simulator.reset(0, street[:3], frozen=True), controls(street, 3, 9))[1]

    expected = run()
    with devices.offline_tpu():
        alike(run(), expected)


def test_a_donated_state_is_updated_in_place_and_then_refused(mini, street):
    simulator = lv.Simulator(mini)
    state = simulator.reset(0)
    with pytest.raises(lv.InputError, match="max_boxes"):
        lv.Simulator(mini, max_boxes=2).step(state, controls(street, 0, 9), donate=True)
    _, expected = simulator.step(state, controls(street, 0, 5))
    address = state.device.world.voxels.store.voxels.misses.unsafe_buffer_pointer()
    after, found = simulator.step(state, controls(street, 0, 5), donate=True)
    assert scan_bytes(found) == scan_bytes(expected)
    assert after.device.world.voxels.store.voxels.misses.unsafe_buffer_pointer() == address
    with pytest.raises(lv.InputError, match="donated"):
        simulator.step(state, controls(street, 0, 5))


def test_after_a_warm_up_the_first_step_compiles_nothing(mini, street):
    simulator = lv.Simulator(mini.with_options(steps=2, kv_frames=3, precision="float8"))
    simulator.warm_up()
    with compilations() as compiled:
        _, scans = simulator.step(simulator.reset(1), controls(street, 0, 9))
    assert compiled == []
    both = range_images(scans), range_images(street[:9])
    assert np.median(np.abs(both[0] - both[1])[(both[0] > 0) & (both[1] > 0)]) < 1.5


@pytest.mark.parametrize("frozen", [False, True])
def test_a_saved_state_goes_on_as_the_original(mini, street, tmp_path, frozen):
    simulator, path = lv.Simulator(mini, sensor="velodyne_vlp32c"), tmp_path / "new folder" / "ü [1].state"
    state = simulator.reset(7, street[:3], frozen=frozen)  # two of these frames wait for the next block
    for start, stop in (3, 9), (9, 13):
        simulator.save(state, path)
        _, found = lv.Simulator(mini, cache_voxels=1).step(simulator.restore(path), controls(street, start, stop))
        state, expected = simulator.step(state, controls(street, start, stop))
        assert (found.frames, found.sensor, scan_bytes(found)) == (
            expected.frames,
            expected.sensor,
            scan_bytes(expected),
        )
    assert list(path.parent.iterdir()) == [path]


def test_saving_and_restoring_refuse_what_does_not_fit(mini, shipped, released, tmp_path):
    simulator, path, notes = lv.Simulator(mini), tmp_path / "state", tmp_path / "notes.txt"
    simulator.save(simulator.reset(0), path)
    notes.write_text("mine")
    for target in notes, tmp_path:
        with pytest.raises(lv.InputError, match="exists and is not"):
            simulator.save(simulator.reset(0), target)
    assert notes.read_text() == "mine"
    for model, message in (lv.load(released), "same model"), (mini.with_options(kv_frames=3), "kv_frames"):
        with pytest.raises(lv.InputError, match=message):
            lv.Simulator(model).restore(path)
    with pytest.raises(lv.InputError, match="not on the simulator's grid, mini64"):
        lv.Simulator(shipped, sensor="waymo_top").step(simulator.restore(path), lv.Controls(poses_ahead(1)))
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b'format_version\\": 1', b'format_version\\": 2'))
    with pytest.raises(lv.InputError, match="format version 2"):
        simulator.restore(path)
    path.write_bytes(whole[:-1000])
    for damaged in path, notes, tmp_path / "absent":
        with pytest.raises(lv.InputError, match=damaged.name):
            simulator.restore(damaged)


def test_a_state_in_bfloat16_is_restored_whole(released, tmp_path):
    simulator = lv.Simulator(lv.load(released), cache_voxels=8192)
    state = simulator.reset(0)
    state = state._replace(device=state.device._replace(memory=jax.tree.map(lambda x: x + 3, state.device.memory)))
    simulator.save(state, tmp_path / "state")
    restored = simulator.restore(tmp_path / "state")
    jax.tree.map(lambda *x: np.testing.assert_array_equal(*x, strict=True), restored.device.memory, state.device.memory)


def streams_equal_their_runs_alone():
    simulator, street = lv.Simulator(lv.load("mini"), sensor="mini32"), lv.procedural_drive(3, 20, "mini32")
    states = [simulator.reset(0), simulator.reset(1, street[:3]), simulator.reset(2, street[:1]), simulator.reset(3)]
    streams, lengths = lv.Streams(simulator, states), [(5, 2, 0, 1), (4, 0, 6, 3)]
    streams.warm_up()
    for counts in lengths:
        starts = [state.course.next_frame for state in states]
        given = [controls(street, a, a + count) if count else None for a, count in zip(starts, counts, strict=True)]
        for index, (own, found) in enumerate(zip(given, streams.step(given), strict=True)):
            if own is None:
                assert found is None
            else:
                states[index], expected = simulator.step(states[index], own)
                alike(found, expected)
        streams[-1] = states[-1] = simulator.reset(4, sources=street[::6], frozen=True)
    with compilations() as compiled:
        streams.step([None, controls(street, 5, 9), None, None])
    assert compiled == []
    alike(*(simulator.step(state, controls(street, 9, 13))[1] for state in (streams[0], states[0])))
    assert streams.device_count == 2


@pytest.mark.slow
def test_streams_over_two_devices_equal_their_runs_alone():
    on_cpu_devices(2, __file__, "streams_equal_their_runs_alone")


def test_streams_refuse_what_does_not_fit(mini, released):
    simulator = lv.Simulator(mini)
    streams = lv.Streams(simulator, [simulator.reset(0)] * 2)
    with pytest.raises(lv.InputError, match="each of 2 streams"):
        streams.step([None])
    with pytest.raises(lv.InputError, match="one size"):
        streams[0] = lv.Simulator(mini, cache_voxels=1).reset(0)
    with pytest.raises(IndexError):
        streams[2] = simulator.reset(0)
    with pytest.raises(lv.InputError, match="at least one"):
        lv.Streams(simulator, [])
    with pytest.raises(lv.InputError, match="causal"):
        lv.Streams(lv.Simulator(lv.load(released / "lidarverse-bidir-pai")), [])


def test_lines_that_could_not_all_be_drawn_are_refused(mini):
    simulator, millimetres = lv.Simulator(mini), lv.Map((np.array([[0, 0, 0], [2e5, 0, 0.0]]),), ("lane_line",))
    with pytest.raises(lv.InputError, match="200 km"):
        simulator.step(simulator.reset(0), lv.Controls(poses_ahead(1), map=millimetres))
