"""A small grammar from plain sentences to a scene graph."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lidarverse_data.errors import InputError
from lidarverse_data.scene import CLASSES
from lidarverse_jax.language.captions import MAX_CHARACTERS
from lidarverse_jax.language.graphs import EGO, Node, SceneGraph
from lidarverse_jax.models.layout import SLOTS

_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_COUNTS = {word: count for count, word in enumerate(_NUMBERS.split())}
_COUNTS |= {
    "a": 1,
    "an": 1,
    "another": 1,
    "a pair of": 2,
    "a couple of": 2,
    "a few": 3,
    "some": 3,
    "several": 4,
    "many": 6,
}
_PLURALS = {"bus": "buses", "coach": "coaches", "lorry": "lorries", "person": "people|persons"}
_NAMES = [(kind, name) for kind, own in CLASSES.items() for name in (kind, *own.names.split())]
_NOUNS = "one", "many", "ego", "it"

# The first rule that matches a whole word, or several, takes them.
_RULES = [
    ("not", "", r"no|not|without|never|\w+n't"),
    *(("caption", caption, rule) for caption, rule in {
        "rain": r"(heavy |light )?(rain(y|ing|s)?|drizzle|downpour)|wet( roads?)?",
        "fog": r"(dense |thick )?(fog(gy)?|misty?)|low visibility",
        "clear": r"clear( sky)?|sunny|dry( roads?)?",
        "a narrow street": r"narrow",
        "a wide road": r"wide",
        "few trees": r"few trees",
        "few buildings": r"few (buildings|houses)",
        "lined with trees": r"(lined with )?trees|tree lined",
        "lined with buildings": r"(lined with )?(buildings|houses)",
    }.items()),
    ("motion", "turn left", r"turn(s|ing)? (to the )?left"),
    ("motion", "turn right", r"turn(s|ing)? (to the )?right"),
    ("motion", "stop", r"stop(s|ped)?|parked|stand(s|ing)?( still)?|wait(s|ing)?|stationary"),
    ("motion", "go straight", r"(go(es|ing)?|driv(e|es|ing)|mov(e|es|ing)|walk(s|ing)?|rid(es|ing))( straight( on)?)?"),
    ("place", "front", r"(right |straight |directly )?(ahead|in front)"),
    ("place", "behind", r"(right |directly )?behind|following"),
    ("place", "left", r"left"),
    ("place", "right", r"right"),
    ("place", "close by", r"close( by)?|near(by)?|next to|beside"),
    ("place", "far from", r"far( away)?|distant|in the distance"),
    ("place", "in line", r"in (our|the same) lane"),
    ("place", "oncoming", r"oncoming|coming towards?"),
    *(("size", size, rf"({words}) than") for size, words in {
        "bigger": "bigger|larger", "smaller": "smaller", "taller": "taller|higher", "shorter": "shorter|lower"
    }.items()),
    ("ego", "", r"(the )?ego( vehicle| car)?|(our|my) (car|vehicle)|we|us|i|me"),
    *(("many", kind, _PLURALS.get(name, f"{name}s")) for kind, name in _NAMES),
    *(("one", kind, name) for kind, name in _NAMES),
    ("count", "", "|".join([r"\d{1,9}", *sorted(_COUNTS, key=len, reverse=True)])),
    ("the", "", r"the|that"),
    ("it", "", r"it|them"),
    ("", "", r"on|to|of|in|at|from|is|are|am|there|our|my|its|side|road|street|day|weather|scene"),
    ("break", "", r"and|with|while|[,;.!\n]"),
]  # fmt: skip
_PATTERN = re.compile(
    "|".join(rf"(?P<r{n}>(?:{rule})(?:(?<!\w)|(?![\w'])))" for n, (*_, rule) in enumerate(_RULES)) + r"|[\w']+"
)


class _Word(NamedTuple):
    role: str
    meaning: str
    text: str


def _clauses(prompt: str) -> Iterator[list[_Word]]:
    clause: list[_Word] = []
    for match in _PATTERN.finditer(re.sub(r"[^\S\n]+|[-_]", " ", prompt.lower().replace("\u2019", "'")) + "."):
        role, meaning, _ = _RULES[int(match.lastgroup[1:])] if match.lastgroup else ("unknown", "", "")
        if role == "break":
            yield clause
            clause = []
        elif role:
            clause.append(_Word(role, meaning, match[0]))


def _count(noun: _Word, before: list[_Word]) -> int:
    said = next((word.text for word in reversed(before) if word.role == "count"), "a")
    count = int(said) if said.isdecimal() else _COUNTS[said]
    return _COUNTS["some"] if noun.role == "many" and count == 1 else count


class _Scene:
    """What the clauses so far have said."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {EGO: Node(EGO, "car", "go straight")}
        self.edges: list[tuple[str, str, str]] = []
        self.subjects: list[str] = []  # of the clause before

    def _objects(self, noun: _Word, before: list[_Word]) -> list[str]:
        """`the` refers to what there is already. Anything else is new."""
        if noun.role in ("ego", "it"):
            return self.subjects if noun.role == "it" and self.subjects else [EGO]
        there = [node.id for node in self.nodes.values() if node.kind == noun.meaning and node.id != EGO]
        if there and [word.role for word in before if word.role in ("count", "the")][-1:] == ["the"]:
            return there if noun.role == "many" else there[-1:]
        if (total := len(self.nodes) - 1 + _count(noun, before)) >= SLOTS:
            raise InputError(f"The prompt has at least {total} objects; expected at most {SLOTS - 1}.")
        names = [f"{noun.meaning}{len(there) + number + 1}" for number in range(_count(noun, before))]
        self.nodes |= {name: Node(name, noun.meaning) for name in names}
        return names

    def _describe(self, subjects: list[str], words: list[_Word], others: list[str]) -> None:
        places = [word.meaning for word in words if word.role in ("place", "size")]
        if subjects == others == [EGO] and places:
            raise InputError(
                f"The prompt has '{' '.join(w.text for w in words)}' with no object; "
                f"expected one of {', '.join(CLASSES)}."
            )
        self.edges += [(a, place, b) for a in subjects for b in others for place in places if a != b]
        for motion in (word.meaning for word in words if word.role == "motion"):
            self.nodes |= {name: self.nodes[name]._replace(motion=motion) for name in subjects}

    def read(self, clause: list[_Word]) -> None:
        """The words up to each noun after the subject relate the subject to it, and the rest to the ego vehicle."""
        nouns = [n for n, word in enumerate(clause) if word.role in _NOUNS]
        # As in "a car ahead, and to the left of the bus", a clause may go on about the subject of the one before.
        goes_on = not nouns or (clause[nouns[0]].role != "ego" and clause[nouns[0] - 1].role == "the" and nouns[0] > 1)
        goes_on |= bool(nouns) and clause[nouns[0]].role in ("ego", "it") and nouns[0] > 0 and len(nouns) == 1
        if nouns and not (goes_on and self.subjects):
            named = [clause[n].role in ("one", "many") for n in nouns]
            if nouns[0] > 0 and named[:2] == [False, True]:  # "ahead of us is a truck"
                clause = [*clause[nouns[0] + 1 : nouns[1] + 1], *clause[: nouns[0] + 1], *clause[nouns[1] + 1 :]]
                return self.read(clause)
            subjects, start = self._objects(clause[nouns[0]], clause[: nouns[0]]), nouns.pop(0) + 1
            self._describe(subjects, clause[: start - 1], [EGO])
        else:
            subjects, start = self.subjects or [EGO], 0
        for end in nouns:
            # Words after the other object's article are its own: "behind a parked bus".
            own = max((n for n in range(start, end) if clause[n].role == "count"), default=end)
            others = self._objects(clause[end], clause[start:end])
            self._describe(subjects, clause[start:own], others)
            self._describe(others, clause[own:end], [EGO])
            start = end + 1
        self._describe(subjects, clause[start:], [EGO])
        self.subjects = (
            subjects if len(clause) > sum(word.role in ("count", "the") for word in clause) else self.subjects
        )
        return None

    def lanes(self) -> list[tuple[str, str, str]]:
        """A vehicle that is ahead or behind, and to neither side, is in line."""
        aside = {(a, b) for a, relation, b in self.edges if relation in ("left", "right", "oncoming")}
        along = [(a, b) for a, relation, b in self.edges if relation in ("front", "behind") and (a, b) not in aside]
        return [(a, "in line", b) for a, b in along if "pedestrian" not in (self.nodes[a].kind, self.nodes[b].kind)]


def parse_prompt(prompt: str) -> SceneGraph:
    """What the grammar does not know is left out, and listed in `not_understood`.

    That takes with it the rest of a clause after a negation, and a clause about an unknown thing.
    """
    if len(prompt) > MAX_CHARACTERS:
        raise InputError(f"Got a prompt of {len(prompt)} characters; expected at most {MAX_CHARACTERS}.")
    scene, captions, unknown = _Scene(), [], []
    for clause in _clauses(prompt):
        roles = [word.role for word in clause]
        if "not" in roles:
            clause, denied = clause[: roles.index("not")], clause[roles.index("not") :]
            unknown.append(" ".join(word.text for word in denied))
        captions += [word.meaning for word in clause if word.role == "caption"]
        unknown += [word.text for word in clause if word.role == "unknown"]
        if any(word.role in _NOUNS for word in clause) or "unknown" not in roles:
            scene.read([word for word in clause if word.role not in ("caption", "unknown")])
        else:
            unknown += [word.text for word in clause if word.role in ("place", "size", "motion")]
    ego, *objects = scene.nodes.values()
    if not (objects or captions or scene.subjects == [EGO]):
        raise InputError(f"Nothing in the prompt {prompt[:80]!r} was understood; expected, say, 'a truck ahead, rain'.")
    edges, caption = dict.fromkeys(scene.edges + scene.lanes()), ", ".join(dict.fromkeys(captions))
    return SceneGraph(tuple(objects), tuple(edges), ego.motion, caption, tuple(dict.fromkeys(unknown)))
