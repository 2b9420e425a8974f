"""The places in a model that can be read or changed, and their names.

| Name       | Site                                                                     |
|------------|--------------------------------------------------------------------------|
| `a9.h7`    | the output of head 7 in layer 9; also `"9.7"`, `"L9H7"` or `(9, 7)`      |
| `a9.h7<q>` | that head's query; `<k>` and `<v>` are the key and value of key-value head 7 |
| `a9.h7<pattern>` | its attention pattern: for each query, the probabilities over the keys |
| `a9.h7<mask>` | its attention mask: for each query, 1 at the keys that it sees        |
| `a9`       | all the heads of layer 9                                                 |
| `m3`       | the output of the MLP in layer 3                                         |
| `m3.n120`  | neuron 120 of that MLP, after the nonlinearity                           |
| `r4`       | the residual stream entering layer 4; `input` is `r0`                    |
| `s3`       | the output of a hybrid's mixer: a state-space layer, linear attention or a convolution |
| `e3`       | what layer 3 adds from an embedding of its own, as in Gemma 4            |
| `a9.h7<g>` | the gate on that head's output, before its nonlinearity, as in Qwen 3.5  |

A sparse dictionary stands at `r4` or `m3`, at `a3` (attention's output, after the output projection), or at `z3` (the
outputs of all the heads of a layer, side by side). `r4.f123` is feature 123 of the dictionary at `r4`, and `r4.error`
is the part of `r4` that its features do not write.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from numbers import Integral
from typing import NamedTuple, Protocol

from interventions.core.errors import UnsupportedModel


class Kind(IntEnum):
    """The activations of a block, in the order in which they are computed. Files hold names, never these numbers."""

    RESIDUAL = 0  # entering the block
    MIXER_IN = auto()  # the mixer's own copy of the stream that it reads
    ATTENTION_IN = auto()  # attention's own copy, if its inputs cannot be told apart by head
    Q = auto()  # Q, K and V are the projections, before any rotation
    K = auto()
    V = auto()
    GATE = auto()  # a projection too, by which some models scale each head's output
    MASK = auto()  # 1 at the keys that a query sees, before the softmax
    PATTERN = auto()  # after the softmax; a query's width is the number of keys
    HEAD = auto()  # z, before the output projection
    ATTENTION = auto()  # after the output projection. Only a dictionary stands here.
    MIXER = auto()  # the output of a layer that mixes tokens without attention
    MIDDLE = auto()  # the residual stream with the outputs of attention and the mixer added
    MLP_IN = auto()  # the MLP's own copy of the stream that it reads
    NEURON = auto()
    MLP = auto()
    EMBEDDING_IN = auto()  # the per-layer embedding's own copy of the stream, by which it is gated
    EMBEDDING = auto()


QKV = (Kind.Q, Kind.K, Kind.V)
BY_KEY = (Kind.MASK, Kind.PATTERN)  # each head has a number for each query and key
PROJECTIONS = (*QKV, Kind.GATE)  # what a head reads from the stream
# The nodes that are not split into units, each with its own copy of the stream.
INPUT_OF = {Kind.MIXER: Kind.MIXER_IN, Kind.MLP: Kind.MLP_IN, Kind.EMBEDDING: Kind.EMBEDDING_IN}
NODES = (Kind.HEAD, *INPUT_OF)  # what writes to the stream
# What only some models have.
RARE = (Kind.MIXER_IN, Kind.ATTENTION_IN, Kind.GATE, Kind.MIXER, Kind.EMBEDDING_IN, Kind.EMBEDDING)


class Point(NamedTuple):
    """One activation tensor, seen as `[..., unit, width]`. Points sort in forward order."""

    layer: int
    kind: Kind


class Site(NamedTuple):
    """One unit of a point: a head, a neuron, or the whole of an MLP's output or the residual stream."""

    point: Point
    unit: int = 0

    def __str__(self) -> str:
        return _FORMATS[self.point.kind].format(self.point.layer, self.unit)


@dataclass(frozen=True)
class Shape:
    """A model's dimensions. `d_mlp` is 0 in an attention-only model, and only a classifier has `labels`.

    Not all layers need be alike: some may have no attention, wider heads, or experts in place of neurons. `unusual` has
    the `axes` of the points that differ from the model's dimensions, and no units for those that do not exist.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    d_vocab: int
    n_ctx: int
    parallel: bool
    causal: bool = True
    labels: tuple[str, ...] = ()
    output_hook: str = "hook_resid_post"  # on what a block hands to the next
    unusual: Mapping[Point, tuple[int, int]] = field(default_factory=dict, hash=False)
    by_length: bool = False  # whether the rotary embedding, and so every token, depends on the prompt's length
    keys_from: Mapping[int, int] = field(default_factory=dict, hash=False)  # for layers that reuse keys and values

    @property
    def hybrid(self) -> bool:
        """Whether some layers mix tokens without attention, as state-space layers do."""
        return any(point.kind is Kind.MIXER for point in self.unusual)

    @property
    def final(self) -> Point:
        """The residual stream after the last block."""
        return Point(self.n_layers, Kind.RESIDUAL)

    def axes(self, point: Point, keys: int = -1) -> tuple[int, int]:
        """The number of units that a point has, and the width of each.

        A pattern is as wide as there are `keys`. The default of -1 lets `unflatten` and `reshape` work that out.
        """
        if point.kind in BY_KEY:
            return self.axes(Point(point.layer, Kind.HEAD))[0], keys
        if point in self.unusual:
            return self.unusual[point]
        if point.kind in RARE:
            return 0, 1
        if point.kind in (Kind.Q, Kind.HEAD):
            return self.n_heads, self.d_head
        if point.kind in (Kind.K, Kind.V):
            return self.n_kv_heads, self.d_head
        if point.kind is Kind.NEURON:
            return self.d_mlp, 1
        return int(self.d_mlp > 0 or point.kind < Kind.MLP_IN), self.d_model

    def points(self, *kinds: Kind) -> list[Point]:
        """Every point of these kinds that the model has, in forward order."""
        points = [Point(layer, kind) for layer in range(self.n_layers) for kind in sorted(kinds)]
        points = [point for point in points if self.axes(point)[0]]
        return [*points, self.final] if Kind.RESIDUAL in kinds else points

    @property
    def attending(self) -> list[int]:
        """The layers that have attention."""
        return [point.layer for point in self.points(Kind.HEAD)]

    def why_not(self, point: Point) -> str:
        """Why the model does not have a point of one of its layers, and what to use in its place."""
        layer, kind = point
        if kind in _RARE_WORDS:
            layers = ", ".join(str(each.layer) for each in self.points(kind))
            others = f"The layers that have one are {layers}." if layers else "Nor has any other."
            return f"Layer {layer} has no {_RARE_WORDS[kind]}. {others}"
        if kind in (Kind.K, Kind.V) and layer in self.keys_from:
            return f"Layer {layer} reuses the keys and values of layer {self.keys_from[layer]}. Use those."
        if kind <= Kind.HEAD and not self.axes(Point(layer, Kind.HEAD))[0]:
            if not self.attending:
                return "It has no attention. Use over='mixers', which are what takes its place."
            layers = ", ".join(map(str, self.attending))
            return f"Layer {layer} has no attention. The layers that have heads are {layers}."
        if kind < Kind.HEAD:
            return (
                f"The queries, keys and values of layer {layer} are not each a projection of the stream, as in latent "
                f"attention. Use the heads' outputs, or edges such as input->a{layer}."
            )
        if not self.d_mlp and self.hybrid:
            return "Its layers have no MLP. Use over='mixers'."
        if not self.d_mlp:
            return "This model is attention-only. Use heads or residual."
        if not self.axes(Point(layer, Kind.MLP))[0]:
            return f"Layer {layer} has no MLP whose output can be read. Use the residual stream."
        return f"The MLP of layer {layer} has experts, so it has no single list of neurons. Use over='mlps'."


class HasFeatures(Protocol):
    """A sparse dictionary, which stands for all its features. `interventions.spaces.features` has those."""

    site: str


SiteLike = str | tuple[int, int] | Site
Sites = SiteLike | HasFeatures | Iterable[SiteLike | HasFeatures]

FAMILIES = {
    "heads": (Kind.HEAD,),
    "mlps": (Kind.MLP,),
    "mixers": (Kind.MIXER,),
    "nodes": NODES,
    "neurons": (Kind.NEURON,),
    "residual": (Kind.RESIDUAL,),
    "qkv": QKV,
    "patterns": (Kind.PATTERN,),
    "masks": (Kind.MASK,),
}

_FORMATS = {Kind.HEAD: "a{}.h{}", Kind.MLP: "m{}", Kind.NEURON: "m{}.n{}", Kind.RESIDUAL: "r{}"}
_FORMATS |= {Kind.Q: "a{}.h{}<q>", Kind.K: "a{}.h{}<k>", Kind.V: "a{}.h{}<v>", Kind.MLP_IN: "m{}"}
_FORMATS |= {Kind.MASK: "a{}.h{}<mask>", Kind.PATTERN: "a{}.h{}<pattern>", Kind.ATTENTION: "a{}"}
_FORMATS |= {Kind.MIXER: "s{}", Kind.MIXER_IN: "s{}", Kind.EMBEDDING: "e{}", Kind.EMBEDDING_IN: "e{}"}
_FORMATS |= {Kind.GATE: "a{}.h{}<g>", Kind.ATTENTION_IN: "a{}"}
_OF_A_HEAD = {"q>": Kind.Q, "k>": Kind.K, "v>": Kind.V, "g>": Kind.GATE, "mask>": Kind.MASK, "pattern>": Kind.PATTERN}
_RARE_WORDS = {
    Kind.MIXER: "mixer, such as a state-space layer",
    Kind.EMBEDDING: "embedding of its own",
    Kind.GATE: "gate on its heads' outputs",
}
_SPELLINGS = [
    (kind, re.compile(pattern.replace("#", r"([0-9]{1,9})"), re.IGNORECASE))
    for kind, pattern in [
        (Kind.HEAD, r"a#\.h#"),
        (Kind.HEAD, r"#\.#"),
        (Kind.HEAD, r"L#\.?H#"),
        (Kind.MLP, r"m#"),
        (Kind.NEURON, r"m#\.n#"),
        (Kind.RESIDUAL, r"r#"),
        (Kind.MIXER, r"s#"),
        (Kind.EMBEDDING, r"e#"),
    ]
]


def patterns_among(points: Iterable[Point]) -> list[Point]:
    """Those of the points that are attention patterns, or masks, which are laid out as patterns are."""
    return [point for point in points if point.kind in BY_KEY]


def by_point(sites: Iterable[Site]) -> dict[Point, tuple[list[int], list[int]]]:
    """For each point of these sites, where its sites stand in the list, and which of its units they are."""
    found: dict[Point, tuple[list[int], list[int]]] = {}
    for index, (point, unit) in enumerate(sites):
        indices, units = found.setdefault(point, ([], []))
        indices.append(index)
        units.append(unit)
    return found


def read_site(name: object) -> Site | None:
    """The site that `name` spells, in any model, or None."""
    if isinstance(name, Site):
        return name
    if isinstance(name, tuple | list) and len(name) == 2 and all(isinstance(n, Integral) for n in name):
        return Site(Point(int(name[0]), Kind.HEAD), int(name[1]))
    if not isinstance(name, str):
        return None
    text = "r0" if name.strip() == "input" else name.strip()
    owner, _, part = text.partition("<")
    if part in _OF_A_HEAD:
        head = read_site(owner)
        if head is None or head.point.kind is not Kind.HEAD:
            return None
        return Site(Point(head.point.layer, _OF_A_HEAD[part]), head.unit)
    for kind, pattern in _SPELLINGS:
        if match := pattern.fullmatch(text):
            layer, *unit = map(int, match.groups())
            return Site(Point(layer, kind), *unit)
    return None


def check_key_value_head(layer: int, head: int, letter: str, n_heads: int, n_kv_heads: int) -> None:
    """Raise if a key or a value is named by a query head's number that no key-value head has."""
    if n_kv_heads <= head < n_heads:
        group = n_heads // n_kv_heads
        shared = head // group
        raise ValueError(
            f"There is no a{layer}.h{head}<{letter}>. Every {group} query heads of this model share one key and one "
            f"value, so the number in a <k> or <v> name is that of a key-value head, from 0 to {n_kv_heads - 1}. "
            f"Head a{layer}.h{head} is served by key-value head {shared}: use a{layer}.h{shared}<{letter}>."
        )


def site(name: object, shape: Shape) -> Site:
    """The site of this model that `name` spells."""
    found = read_site(name)
    if found is not None:
        kind = found.point.kind
        if found.point in shape.points(kind) and 0 <= found.unit < shape.axes(found.point)[0]:
            return found
        if kind in (Kind.K, Kind.V) and found.point in shape.points(kind):
            layer, heads = found.point.layer, shape.axes(Point(found.point.layer, Kind.HEAD))[0]
            check_key_value_head(layer, found.unit, kind.name.lower(), heads, shape.axes(found.point)[0])
        elsewhere = kind in RARE and shape.points(kind)
        if (found.point in shape.unusual or kind in BY_KEY or elsewhere) and not shape.axes(found.point)[0]:
            raise UnsupportedModel(f"This model has no {found}. {shape.why_not(found.point)}")
    layer = shape.n_layers - 1
    valid = [f"heads a0.h0 to a{layer}.h{shape.n_heads - 1} (or '0.0', 'L0H0', (0, 0))"]
    valid += ["their <q>, <k>, <v>, <mask> and <pattern>"]
    if shape.d_mlp:
        valid += [f"MLPs m0 to m{layer}", f"neurons m0.n0 to m{layer}.n{shape.d_mlp - 1}"]
    for kind, words in (Kind.MIXER, "mixers"), (Kind.EMBEDDING, "per-layer embeddings"):
        valid += [f"{words} such as {Site(point)}" for point in shape.points(kind)[:1]]
    valid += [f"the residual stream r0 (or input) to r{layer + 1}", f"or all of {', '.join(FAMILIES)}, edges"]
    raise ValueError(f"Unknown site {name!r:.80}. This model has {'; '.join(valid)}.")


def listed(sites: object) -> list[object]:
    """The items of a collection of names, or a single name as the only item."""
    if hasattr(sites, "as_circuit"):  # a finder's result stands for the members that it found
        sites = sites.as_circuit()
    if isinstance(sites, str) or read_site(sites) is not None or not isinstance(sites, Iterable):
        return [sites]
    return list(sites)


def select(sites: object, shape: Shape) -> list[Site]:
    """The sites meant by a name, a family such as `"heads"`, or a collection of either, each once."""
    found: list[Site] = []
    for name in listed(sites):
        if isinstance(name, str) and name in FAMILIES:
            points = shape.points(*FAMILIES[name])
            if not points:
                first = min(shape.attending, default=0)
                raise UnsupportedModel(f"This model has no {name}. {shape.why_not(Point(first, FAMILIES[name][0]))}")
            found += [Site(point, unit) for point in points for unit in range(shape.axes(point)[0])]
        elif isinstance(name, str) and "+" in name:
            found += select(name.split("+"), shape)
        elif (layer := read_attention(name)) is not None and layer in shape.attending:
            found += [head for head in select("heads", shape) if head.point.layer == layer]
        else:
            found.append(site(name, shape))
    return list(dict.fromkeys(found))


def read_attention(name: object) -> int | None:
    """The layer whose whole attention a name such as `a5` stands for, or None."""
    point = read_place(name) if isinstance(name, str) else None
    return point.layer if point is not None and point.kind is Kind.ATTENTION else None


def masks_of(heads: object, shape: Shape) -> list[Site]:
    """The attention masks of some heads."""
    sites = select(heads, shape)
    if others := [site for site in sites if site.point.kind not in (Kind.HEAD, Kind.MASK)]:
        raise ValueError(f"{others[0]} is not a head, so it has no attention. Give heads or layers, like 'a9.h7'.")
    return [Site(Point(point.layer, Kind.MASK), unit) for point, unit in sites]


ERROR = -1  # the unit of a dictionary's error
_KINDS = {"r": Kind.RESIDUAL, "m": Kind.MLP, "a": Kind.ATTENTION, "z": Kind.HEAD}
_LETTERS = {kind: letter for letter, kind in _KINDS.items()}
_PLACE = re.compile(r"([rmaz])([0-9]{1,9})")
_FEATURE = re.compile(_PLACE.pattern + r"\.(?:f([0-9]{1,9})|error)")


class Feature(NamedTuple):
    """One feature of the dictionary at a point, or its error."""

    point: Point
    unit: int

    def __str__(self) -> str:
        place = place_name(self.point)
        return f"{place}.error" if self.unit == ERROR else f"{place}.f{self.unit}"


def place_name(point: Point) -> str:
    return f"{_LETTERS[point.kind]}{point.layer}"


def read_place(name: str) -> Point | None:
    """The point that a name such as `r6` stands for, or None."""
    match = _PLACE.fullmatch("r0" if name == "input" else name)
    return None if match is None else Point(int(match[2]), _KINDS[match[1]])


def read_feature(name: str) -> Feature | None:
    """The feature that a name such as `r6.f123` stands for, or None."""
    match = _FEATURE.fullmatch(name)
    if match is None:
        return None
    return Feature(Point(int(match[2]), _KINDS[match[1]]), ERROR if match[3] is None else int(match[3]))
