"""The yard in each format, written from that format's definition. Each function returns the path to open."""

import io
import json
import struct
import tarfile
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation
from yard import BOX_M, BOX_SIZE_M, BOX_YAW, EPOCH_S, LINE_M, Sweep, fired, pose, vehicle_at, wxyz

from lidarverse_data.sensor import load_sensor

FRAMES = range(3)
BOX = pose(BOX_M, BOX_YAW)
ROOF = pose([1.2, 0, 1.9])
FAN_DEG = np.r_[np.linspace(3, -5, 9), np.linspace(-7, -19, 7)]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, default=np.ndarray.tolist).encode())
    return path


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def put_tar(path, members):
    with tarfile.open(put(path, b""), "w") as archive:
        for name, content in reversed(members.items()):
            data = content if isinstance(content, bytes) else json.dumps(content, default=np.ndarray.tolist).encode()
            (info := tarfile.TarInfo(f"./{name}")).size = len(data)
            archive.addfile(info, io.BytesIO(data))


def beams(name):
    return np.array(load_sensor(name).elevation_deg)


def field(number, value):
    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def doubles(number, values):
    return b"".join(field(number, float(value)) for value in np.ravel(values))


def numbered(values, numbers=(1, 2, 3)):
    return b"".join(field(number, float(value)) for number, value in zip(numbers, values, strict=True))


TOP = pose([1.43, 0, 2.18], np.deg2rad(148), 0.004)


def waymo_frame(frame, columns=1100):
    sweep = Sweep(frame / 10, TOP, FAN_DEG, columns, 180 - 180 / columns - 148)
    returns = np.stack(np.broadcast_arrays(sweep.range_m, 0.25, 0, -1), -1).astype("<f4")
    returns[0, :5, 0] = -1
    angles = Rotation.from_matrix(sweep.vehicle[:, :3, :3]).as_euler("ZYX")[:, ::-1]
    pixel_poses = np.tile(np.c_[angles, sweep.vehicle[:, :3, 3]], (len(FAN_DEG), 1, 1)).astype("<f4")
    box = np.linalg.inv(vehicle := vehicle_at(frame / 10 + 0.05)) @ BOX
    label = [*box[:3, 3], *BOX_SIZE_M, np.arctan2(box[1, 0], box[0, 0])]
    return EPOCH_S * 10**6 + frame * 10**5, vehicle, returns, pixel_poses, label


def waymo_v1(root, **size):
    def matrix(array):
        return zlib.compress(field(1, array.tobytes()) + field(2, b"".join(field(1, side) for side in array.shape)))

    top = field(1, 1) + doubles(2, np.deg2rad(FAN_DEG[::-1])) + field(5, doubles(1, TOP))
    records = b""
    for frame in FRAMES:
        stamp, vehicle, returns, pixel_poses, label = waymo_frame(frame, **size)
        data = field(1, field(3, field(1, 2)) + field(3, top)) + field(2, stamp) + field(3, doubles(1, vehicle))
        data += field(5, field(1, 2)) + field(
            5, field(1, 1) + field(2, field(2, matrix(returns)) + field(4, matrix(pixel_poses)))
        )
        data += field(6, field(1, numbered(label, (1, 2, 3, 5, 4, 6, 7))) + field(3, 1) + field(4, b"one"))
        data += field(10, field(4, b"".join(field(2, numbered(point)) for point in LINE_M))) * (frame == 0)
        records += struct.pack("<QI", len(data), 0) + data + bytes(4)
    return put(root / "segment-1.tfrecord", records)


def waymo_v2(root, **size):
    tables = {name: [] for name in ("vehicle_pose", "lidar", "lidar_pose", "lidar_box")}
    for frame in FRAMES:
        stamp, vehicle, returns, pixel_poses, label = waymo_frame(frame, **size)
        key = {"key.frame_timestamp_micros": stamp}
        tables["vehicle_pose"].append(key | {"[VehiclePoseComponent].world_from_vehicle.transform": vehicle.ravel()})
        for name, kind, laser, image in (
            ("lidar", "LiDAR", 2, returns[:2]),
            ("lidar", "LiDAR", 1, returns),
            ("lidar_pose", "LiDARPose", 1, pixel_poses),
        ):
            parts = {"values": image.ravel(), "shape": image.shape}
            row = {f"[{kind}Component].range_image_return1.{part}": value for part, value in parts.items()}
            tables[name].append(key | {"key.laser_name": laser} | row)
        names = [*(f"box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"), "box.heading", "type"]
        row = {f"[LiDARBoxComponent].{name}": value for name, value in zip(names, [*label, 1], strict=True)}
        tables["lidar_box"].append(key | {"key.laser_object_id": "one"} | row)
    parts = {"extrinsic.transform": TOP.ravel(), "beam_inclination.values": np.deg2rad(FAN_DEG[::-1])}
    parts |= {"beam_inclination.min": -0.33, "beam_inclination.max": 0.05}
    tables["lidar_calibration"] = [
        {"key.laser_name": 1} | {f"[LiDARCalibrationComponent].{k}": v for k, v in parts.items()}
    ]
    for name, rows in tables.items():
        pq.write_table(pa.Table.from_pylist(rows), put(root / name / "1_2.parquet", b""), row_group_size=4)
    return root


def nuscenes(root, columns=1084):
    mount, tables = pose([0.94, 0, 1.84], -np.pi / 2), {"sample_data": [], "ego_pose": [], "sample_annotation": []}
    for frame in FRAMES:
        sweep = Sweep((frame - 1) / 20, mount, beams("nuscenes_hdl32e")[::-1], columns, turn_s=0.05)
        vehicle, stamp, name = (
            vehicle_at(frame / 20),
            EPOCH_S * 10**6 + frame * 50_000,
            f"sweeps/LIDAR_TOP/{frame}.pcd.bin",
        )
        table = np.dstack([sweep.seen_from(vehicle @ mount), 0 * sweep.ring + 63.75, sweep.ring])
        put(root / name, fired(table).astype("<f4").tobytes())
        links = {"sample_token": f"key {frame > 0}", "ego_pose_token": f"ego {frame}", "calibrated_sensor_token": "top"}
        tables["sample_data"] += [links | {"timestamp": stamp, "filename": file} for file in (name, "CAM_FRONT/1.jpg")]
        tables["ego_pose"].append({"token": f"ego {frame}", "rotation": wxyz(vehicle), "translation": vehicle[:3, 3]})
        if frame != 1:  # the key frames lie either side of the box's place in frame 1
            box = {"translation": BOX_M + (frame - 1), "rotation": wxyz(BOX), "size": np.take(BOX_SIZE_M, [1, 0, 2])}
            tables["sample_annotation"].append(box | {"sample_token": links["sample_token"], "instance_token": "one"})
            tables.setdefault("sample", []).append(
                {"token": links["sample_token"], "timestamp": stamp, "scene_token": "s"}
            )
    tables |= {
        "calibrated_sensor": [{"token": "top", "rotation": wxyz(mount), "translation": mount[:3, 3]}],
        "instance": [{"token": "one", "category_token": "car"}],
        "category": [{"token": "car", "name": "vehicle.car"}],
        "log": [{"token": "log", "location": "yard"}],
        "scene": [{"token": "s", "log_token": "log", "name": "scene-0001"}],
    }
    for name, rows in tables.items():
        put(root / "v1.0-mini" / f"{name}.json", rows)
    bend = {
        "start_pose": [*LINE_M[0, :2], 0],
        "shape": "LSR",
        "radius": 10,
        "segment_length": [5 * np.pi, 3, 5 * np.pi],
    }
    city = {
        "node": [{"token": str(n), "x": x, "y": y} for n, (x, y, _) in enumerate([*LINE_M, (0, 0, 0), (9, 9, 0)])],
        "line": [{"token": "near", "node_tokens": ["0", "1", "2"]}, {"token": "far", "node_tokens": ["3", "4"]}],
        "polygon": [{"token": "p", "exterior_node_tokens": ["0", "1", "2"]}],
        "lane_divider": [{"line_token": "near"}, {"line_token": "far"}],
        "ped_crossing": [{"polygon_token": "p"}],
        "arcline_path_3": {"lane": [bend]},
    }
    put(root / "maps/expansion/yard.json", city)
    return root


def argoverse2(root, columns=1200):
    def rigid(matrix):
        return dict(zip(("qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m"), [*wxyz(matrix), *matrix[:3, 3]], strict=True))

    def save(name, rows):
        pd.DataFrame(rows).to_feather(put(root / name, b""))

    mounts, labels = {"up_lidar": ROOF, "down_lidar": pose([1.2, 0, 1.7], 0.2, roll=np.pi)}, []
    for frame in FRAMES:
        stamp, vehicle, parts = EPOCH_S * 10**9 + frame * 10**8, vehicle_at(frame / 10), []
        for number, mount in enumerate(mounts.values()):
            sweep = Sweep(frame / 10, mount, beams("velodyne_vlp32c"), columns, 135)
            values = dict(zip("xyz", fired(sweep.seen_from(vehicle)).T.astype(np.float32), strict=True))
            values |= {
                "laser_number": fired(sweep.ring) + 32 * number,
                "offset_ns": np.int32(fired(sweep.time_s) * 1e9),
            }
            parts.append(pd.DataFrame(values | {"intensity": np.uint8(64)}))
        save(f"sensors/lidar/{stamp}.feather", pd.concat(parts).sort_values("offset_ns", ignore_index=True))
        size = dict(zip(("length_m", "width_m", "height_m"), BOX_SIZE_M, strict=True))
        labels.append(
            {
                "timestamp_ns": stamp,
                "track_uuid": "one",
                "category": "BUS",
                **size,
                **rigid(np.linalg.inv(vehicle) @ BOX),
            }
        )
    save("annotations.feather", labels)
    save("calibration/egovehicle_SE3_sensor.feather", [{"sensor_name": n} | rigid(m) for n, m in mounts.items()])
    save(
        "city_SE3_egovehicle.feather",
        [{"timestamp_ns": EPOCH_S * 10**9 + n * 10**7} | rigid(vehicle_at(n / 100)) for n in range(40)],
    )
    line = [dict(zip("xyz", point, strict=True)) for point in LINE_M]
    lane = {"left_lane_boundary": line, "right_lane_boundary": line[::-1]}
    lane |= {"left_lane_mark_type": "SOLID_WHITE", "right_lane_mark_type": "SOLID_WHITE"}
    put(
        root / "map/log_map_archive_1.json",
        {"lane_segments": {"1": lane}, "pedestrian_crossings": {}, "drivable_areas": {}},
    )
    return root


def pandaset(root, columns=1100):
    from lidarverse_data.readers.pandaset import _CAMERA_FROM_LIDAR, _LIDAR_FROM_BEAMS

    (camera_from_lidar := pose(_CAMERA_FROM_LIDAR[1]))[:3, :3] = Rotation.from_quat(
        _CAMERA_FROM_LIDAR[0], scalar_first=True
    ).as_matrix()
    mount, cameras = pose([0.8, 0, 1.85], np.pi / 2), []
    for frame in FRAMES:
        sweep = Sweep(frame / 10 - 0.05, mount, beams("pandaset_pandar64"), columns, 90)
        table = pd.DataFrame(fired(sweep.world_m), columns=[*"xyz"])
        table = table.assign(i=63.75, t=EPOCH_S + frame / 10 - 0.05 + fired(sweep.time_s), d=0)
        pd.concat([table, table[:99].assign(d=1, z=0.0)]).to_pickle(
            put(root / f"lidar/{frame:02d}.pkl.gz", b""), compression={"method": "gzip", "compresslevel": 1}
        )
        box = {"uuid": "one", "label": "Car", "yaw": BOX_YAW - np.pi / 2, "stationary": True}
        box |= dict(zip((f"position.{a}" for a in "xyz"), BOX_M, strict=True))
        box |= dict(zip((f"dimensions.{a}" for a in "yxz"), BOX_SIZE_M, strict=True))
        twice = pd.DataFrame([box | {"cuboids.sensor_id": 0}, box | {"cuboids.sensor_id": 1, "uuid": "twin"}])
        twice.to_pickle(put(root / f"annotations/cuboids/{frame:02d}.pkl", b""))
        camera = vehicle_at(frame / 10) @ mount @ np.linalg.inv(camera_from_lidar @ _LIDAR_FROM_BEAMS)
        cameras.append(
            {
                "heading": dict(zip("wxyz", wxyz(camera), strict=True)),
                "position": dict(zip("xyz", camera[:3, 3], strict=True)),
            }
        )
    put(root / "camera/front_camera/poses.json", cameras)
    put(root / "camera/front_camera/timestamps.json", [EPOCH_S + frame / 10 for frame in FRAMES])
    return root


CLIP = "ad.1_2"


def nvidia_scene(root, layers):
    box = {"object_to_world": BOX, "object_lwh": BOX_SIZE_M, "object_is_moving": False, "object_type": "Car"}
    put_tar(
        root / f"all_object_info/{CLIP}.tar", {f"{CLIP}.{n:06d}.all_object_info.json": {"one": box} for n in range(7)}
    )
    labels = [{"labelData": {"shape3d": {"polyline3d": {"vertices": LINE_M}}}}]
    put_tar(layers / f"3d_lanelines/{CLIP}.tar", {f"{CLIP}.lanelines.json": {"labels": labels}})
    put_tar(layers / f"3d_poles/{CLIP}.tar", {f"{CLIP}.poles.json": {"labels": [{"labelFamily": "EMPTY"}]}})
    return root


def start_and_end():
    return vehicle_at(np.add.outer(FRAMES, [0, 1]) / 10) @ ROOF


def pai(root, every=1):
    members = {}
    for frame in FRAMES:
        sweep = Sweep(frame / 10, ROOF, beams("pai_pandar128"), 3600, 180 - 0.05)
        parts = {"row": np.uint8(sweep.ring), "col": np.uint16(sweep.column), "range": np.float16(sweep.range_m)}
        for kind, values in (parts | {"intensity": np.float16(0 * sweep.ring + 0.25)}).items():
            members[f"{CLIP}.{3 * frame:06d}.lidar_{kind}.npz"] = npz(arr_0=values.ravel()[::every])
    put_tar(root / f"lidar/{CLIP}.tar", members)
    stamps, ids = EPOCH_S * 10**6 + np.add.outer(FRAMES, [0, 1]) * 10**5, [f"{3 * frame:06d}" for frame in FRAMES]
    put(root / f"metadata/{CLIP}.npz", npz(frame_indices=ids, timestamps_list=stamps, pose_list=start_and_end()))
    return nvidia_scene(root, root / "hdmap_raw")


def rds_hq(root, columns=1200):
    members = {}
    for frame, (start, _) in enumerate(start_and_end()):
        sweep = Sweep(frame / 10, ROOF, beams("pai_pandar128"), columns)
        arrays = {"xyz": np.float32(fired(sweep.seen_from(start))), "row": fired(sweep.ring).astype(np.uint8)}
        arrays |= {"column": np.uint16(fired(sweep.time_s) * 35990), "intensity": np.full(sweep.ring.size, 0.25, "f2")}
        members[f"{CLIP}.{3 * frame:06d}.lidar_raw.npz"] = npz(**arrays, lidar_to_world=start)
    put_tar(root / f"lidar_raw/{CLIP}.tar", members)
    return nvidia_scene(root, root)


def lidarverse_sample(root, columns=256):
    sweeps = [Sweep(frame / 10, ROOF, FAN_DEG, columns) for frame in FRAMES]
    boxes = {"object_to_world": BOX, "lwh": BOX_SIZE_M, "valid": True, "is_moving": False, "track_id": 0, "class": 0}
    arrays = {f"box_{name}": np.array([[value, np.zeros_like(value)]] * len(FRAMES)) for name, value in boxes.items()}
    arrays |= {
        "map_vertices": LINE_M,
        "map_offsets": [0, 3],
        "map_kinds": [1],
        "pose_sensor_start_end": start_and_end(),
    }
    arrays |= {"range_m": np.float32([sweep.range_m for sweep in sweeps]), "timestamp_us": np.array(FRAMES) * 10**5}
    return put(
        root / "sample_000.npz", npz(**arrays, ray_directions=sweeps[0].raw_m / sweeps[0].range_m[..., None], fps=10)
    )


def ros_messages(store, columns, odometry):
    """Sweeps are stamped at their end, and logged on another clock."""

    def make(kind, *values):
        return store.types[kind.replace("/", "/msg/")](*values)

    def header(time_s, frame):
        stamp = make("builtin_interfaces/Time", *divmod(round(time_s * 1e9) + EPOCH_S * 10**9, 10**9))
        return make("std_msgs/Header", *[0] * (len(store.fielddefs["std_msgs/msg/Header"][1]) - 2), stamp, frame)

    def link(time_s, parent, child, matrix):
        turn = make("geometry_msgs/Quaternion", *np.roll(wxyz(matrix), -1))
        if odometry and parent == "odom":
            where, still = (
                make("geometry_msgs/Pose", make("geometry_msgs/Point", *matrix[:3, 3]), turn),
                make("geometry_msgs/Vector3", 0, 0, 0),
            )
            twist = make("geometry_msgs/TwistWithCovariance", make("geometry_msgs/Twist", still, still), np.zeros(36))
            return make(
                "nav_msgs/Odometry",
                header(time_s, parent),
                child,
                make("geometry_msgs/PoseWithCovariance", where, np.zeros(36)),
                twist,
            )
        step = make("geometry_msgs/Transform", make("geometry_msgs/Vector3", *matrix[:3, 3]), turn)
        return make("tf2_msgs/TFMessage", [make("geometry_msgs/TransformStamped", header(time_s, parent), child, step)])

    yield "/tf_static", 0, link(-9, "base_link", "/lidar", ROOF)
    layout = {"names": [*"xyz", "intensity", "ring", "time"], "formats": [*["<f4"] * 4, "<u2", "<f4"]}
    point = np.dtype(layout | {"offsets": [0, 4, 8, 16, 20, 22], "itemsize": 32})
    fields = [
        make("sensor_msgs/PointField", name, at, 4 if kind == "<u2" else 7, 1)
        for name, (kind, at) in point.fields.items()
    ]
    for tick in range(-2, 13):
        yield "/odom" if odometry else "/tf", tick + 3, link(tick / 50, "odom", "base_link", vehicle_at(tick / 50))
        if tick % 5 == 0:
            sweep, records = (
                Sweep(tick / 50 - 0.1, ROOF, FAN_DEG[::-1], columns),
                np.zeros(len(FAN_DEG) * columns, point),
            )
            values = *fired(sweep.raw_m).T, 63.75, fired(sweep.ring), fired(sweep.time_s) - 0.1
            for name, value in zip(point.names, values, strict=True):
                records[name] = value
            cloud = 1, len(records), fields, False, 32, records.nbytes, records.view(np.uint8), True
            yield "/points", tick + 3, make("sensor_msgs/PointCloud2", header(tick / 50, "lidar"), *cloud)


def ros1_store():
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return store


def write_bag(writer, store, serialize, columns, odometry):
    with writer:
        connections = {}
        for topic, tick, message in ros_messages(store, columns, odometry):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
            writer.write(connections[topic], tick * 10**7, serialize(message, message.__msgtype__))


def ros1(root, columns=900):
    write_bag(rosbag1.Writer(root / "drive.bag"), store := ros1_store(), store.serialize_ros1, columns, False)
    return root


def ros2(root, columns=900):
    store = get_typestore(Stores.ROS2_HUMBLE)
    write_bag(rosbag2.Writer(root / "bag", version=8), store, store.serialize_cdr, columns, True)
    return root


def mcap(root, columns=900):
    store, channels = get_typestore(Stores.ROS2_HUMBLE), {}
    (writer := McapWriter(str(root / "drive.mcap"))).start("ros2")
    for topic, tick, message in ros_messages(store, columns, False):
        if topic not in channels:
            channels[topic] = writer.register_channel(
                topic, "cdr", writer.register_schema(message.__msgtype__, "ros2msg", b"")
            )
        writer.add_message(channels[topic], tick * 10**7, bytes(store.serialize_cdr(message, message.__msgtype__)), 0)
    writer.finish()
    return root / "drive.mcap"


def folder(root, columns=900, points=lambda sweep, middle: sweep.raw_m, name="{:06d}.bin", mount=ROOF, **sensor):
    """Scans with no field but their points, which `points` may change, and KITTI's poses."""
    poses = vehicle_at(np.array(FRAMES) / 10) @ mount
    for frame in FRAMES:
        sweep = Sweep(frame / 10 - 0.05, mount, **{"elevation_deg": FAN_DEG, "columns": columns} | sensor)
        points_m = np.reshape(points(sweep, poses[frame]), (-1, 3))
        put(root / name.format(frame), np.c_[points_m, np.full(len(points_m), 0.25)].astype("<f4").tobytes())
    np.savetxt(root / "poses.txt", poses[:, :3].reshape(-1, 12))
    return root
