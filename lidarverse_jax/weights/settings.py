"""Frozen dataclasses to and from plain JSON values."""

import dataclasses
import difflib
import inspect
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from lidarverse_data.errors import InputError
from lidarverse_data.sensor import Sensor, load_sensor


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0)
    return InputError(f"There is no setting {key!r}." + (f" Did you mean {nearest[0]!r}?" if nearest else ""))


def to_json(value: Any) -> Any:
    if isinstance(value, Sensor):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, tuple | list) else value


def merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def fields_from_json(kinds: Mapping[str, Any], values: Mapping[str, Any], name: str) -> dict[str, Any]:
    for key in sorted(values.keys() - kinds.keys()):
        raise unknown_key(f"{name}.{key}", (f"{name}.{known}" for known in kinds))
    return {key: from_json(kinds[key], item, f"{name}.{key}") for key, item in values.items()}


def from_json(kind: Any, value: Any, name: str) -> Any:
    """Build `kind` from `value`, refusing unknown keys and wrong types. `name` says where it is, for messages."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if value is None else from_json(arguments[0], value, name)
    if kind is Sensor:
        return Sensor.from_json(value) if isinstance(value, dict) else load_sensor(value)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        build: Any = kind
        # A field whose default is a dataclass keeps that default's values for what is not given.
        defaults = {f.name: to_json(f.default) for f in dataclasses.fields(kind) if dataclasses.is_dataclass(f.default)}
        value = {key: merged(defaults.get(key), item) for key, item in value.items()}
        given = fields_from_json(typing.get_type_hints(kind), value, name)
        for key, parameter in inspect.signature(build).parameters.items():
            if key not in given and parameter.default is parameter.empty:
                raise InputError(f"{name} has no {key}; expected one.")
        return build(**given)
    if origin is dict and isinstance(value, dict):
        return {key: from_json(arguments[1], item, f"{name}.{key}") for key, item in value.items()}
    if origin is tuple and isinstance(value, list | tuple) and (... in arguments or len(value) == len(arguments)):
        return tuple(from_json(arguments[0], item, name) for item in value)
    if (origin is typing.Literal and value in arguments) or type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    raise InputError(f"{name} is {value!r}; expected {kind if origin else kind.__name__}.")
