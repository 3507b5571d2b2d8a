"""A scene graph: objects, how they move, and how they stand to each other. As JSON, any program can write one."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lidarverse_data.errors import InputError, reading, require_version
from lidarverse_data.scene import CLASSES, class_of
from lidarverse_jax.models.layout import MOTIONS, RELATIONS, SLOTS, Graph

FORMAT_VERSION = 1
EGO = "ego"


class Node(NamedTuple):
    id: str
    kind: str  # in `CLASSES`
    motion: str = "any"


def _one_of(word: str, known: Iterable[str], what: str) -> str:
    if (plain := " ".join(word.lower().split())) not in (known := list(known)):
        raise InputError(f"The graph has the {what} {word!r}; expected one of {', '.join(known)}.")
    return plain


@dataclasses.dataclass(frozen=True)
class SceneGraph:
    objects: tuple[Node, ...] = ()
    edges: tuple[tuple[str, str, str], ...] = ()  # subject, relation, object; `ego` is the vehicle itself
    ego_motion: str = "go straight"
    caption: str = ""  # for the world model
    not_understood: tuple[str, ...] = ()  # words of the prompt that had no effect

    def __post_init__(self) -> None:
        if len(self.objects) >= SLOTS:
            raise InputError(f"The scene has {len(self.objects)} objects; expected at most {SLOTS - 1}.")
        if len(set(self.ids)) < len(self.ids):
            raise InputError(f"The graph's objects are {', '.join(self.ids)}; expected a different id for each.")
        for subject, relation, other in self.edges:
            if subject == other or not {subject, other} <= set(self.ids):
                raise InputError(f"An edge joins {subject!r} and {other!r}; expected two of {', '.join(self.ids)}.")
            number = RELATIONS.index(relation)
            denials = {
                (subject, RELATIONS[number ^ 1], other),
                (other, relation if number < 8 else RELATIONS[number ^ 1], subject),
            }
            for denial in denials & set(self.edges) if number < 10 else ():
                raise InputError(
                    f"The scene has both '{subject} {relation} {other}' and '{' '.join(denial)}'. Drop one."
                )

    @property
    def ids(self) -> list[str]:
        return [EGO, *(node.id for node in self.objects)]

    def slots(self) -> Graph:
        nodes = [Node(EGO, "car", self.ego_motion), *self.objects]
        kind, motion = np.zeros((2, SLOTS), np.int32)
        kind[: len(nodes)] = [list(CLASSES).index(node.kind) for node in nodes]
        motion[: len(nodes)] = [MOTIONS.index(node.motion) for node in nodes]
        edges = np.zeros((SLOTS, SLOTS, len(RELATIONS)), bool)
        for subject, relation, other in self.edges:
            edges[self.ids.index(subject), self.ids.index(other), RELATIONS.index(relation)] = True
        return Graph._make((kind, motion, edges, np.arange(SLOTS) < len(nodes)))

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "objects": [{"id": node.id, "class": node.kind, "motion": node.motion} for node in self.objects],
            "edges": [list(edge) for edge in self.edges],
            "ego_motion": self.ego_motion,
            "caption": self.caption,
            "not_understood": list(self.not_understood),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        given = cls().to_json() | {_one_of(key, cls().to_json(), "key"): value for key, value in fields.items()}
        require_version("The graph", given["format_version"], FORMAT_VERSION)

        def node(fields: dict[str, Any]) -> Node:
            own = {_one_of(key, ("id", "class", "motion"), "key"): value for key, value in fields.items()}
            kind = _one_of(class_of(own["class"]) or own["class"], CLASSES, "class")
            return Node(str(own["id"]), kind, _one_of(own.get("motion") or "any", MOTIONS, "motion"))

        edges = tuple((str(a), _one_of(relation, RELATIONS, "relation"), str(b)) for a, relation, b in given["edges"])
        motion, rest = _one_of(given["ego_motion"], MOTIONS, "motion"), tuple(given["not_understood"])
        return cls(tuple(map(node, given["objects"])), edges, motion, str(given["caption"] or ""), rest)


def read_graph(path: str | os.PathLike[str]) -> SceneGraph:
    with reading(path, "a scene graph as JSON, with objects and edges"):
        return SceneGraph.from_json(json.loads(Path(path).read_bytes()))
