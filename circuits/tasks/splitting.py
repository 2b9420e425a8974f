"""Split a task's pairs into parts, so that no part's clean prompt is met in another.

If a test prompt is also a training pair's clean or corrupt prompt, a circuit was chosen with that prompt's
activations, and the test is not held out. Here a pair is its two prompts, each as a value that is equal for
equal prompts.
"""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from numbers import Integral

import networkx as nx
import numpy as np

Prompts = tuple[Hashable, Hashable]  # a pair's clean and corrupt prompt


def split(pairs: Sequence[Prompts], sizes: Sequence[float], seed: int, group: bool) -> list[list[int]]:
    """The indices of the pairs in each part. `Task.split` explains the arguments."""
    if group not in (True, False):
        raise ValueError(f"group must be True or False, not {group!r:.80}.")
    total = len(pairs)
    ends = np.cumsum([size if isinstance(size, Integral) else size * total for size in sizes or (0.5,)])
    cuts = [0, *ends.round().astype(int)]
    cuts += [total] if cuts[-1] < total or len(cuts) == 2 else []
    if cuts[-1] > total or min(np.diff(cuts)) < 1:
        raise ValueError(f"{total} pairs cannot be split into parts of {sizes}: each needs at least one pair.")
    order = np.random.default_rng(seed).permutation(total)
    parts = [part.tolist() for part in np.split(order, cuts[1:-1])]
    if group and _leaks(pairs, parts):
        return _grouped(pairs, order.tolist(), np.diff(cuts))
    return parts


def _leaks(pairs: Sequence[Prompts], parts: list[list[int]]) -> bool:
    """Whether a part's clean prompt occurs in another part, as a clean or as a corrupt one."""
    home = {pairs[index][0]: number for number, part in enumerate(parts) for index in part}
    for number, part in enumerate(parts):
        if any(home.get(prompt, number) != number for index in part for prompt in pairs[index]):
            return True
    return False


def _grouped(pairs: Sequence[Prompts], order: list[int], wanted: np.ndarray) -> list[list[int]]:
    """Give each clean prompt to one part. A pair follows its clean prompt, unless its corrupt one is elsewhere."""
    counts = Counter(pairs[index][0] for index in order)
    groups = _linked([pairs[index] for index in order])
    home = _whole_groups(groups, counts, wanted) or _cut_groups(groups, counts, wanted)
    parts: list[list[int]] = [[] for _ in wanted]
    for index in order:
        clean, corrupt = pairs[index]
        if home.get(corrupt, home[clean]) == home[clean]:
            parts[home[clean]].append(index)
    if not all(parts):
        raise ValueError(
            f"The {len(pairs):,} pairs share so many prompts that a part would be empty. Give more prompts, or let "
            "circuits.pair_up choose the corrupt ones, which links them in twos. If the parts may share prompts, pass "
            "group=False (--no-group)."
        )
    if lost := len(pairs) - sum(map(len, parts)):
        warnings.warn(
            f"{lost:,} of {len(pairs):,} pairs were left out of the split, since their two prompts are in different "
            "parts. To lose none, let circuits.pair_up choose the corrupt prompts, which links them in twos.",
            stacklevel=4,
        )
    return parts


def _linked(pairs: Sequence[Prompts]) -> list[list[Hashable]]:
    """The groups of clean prompts that pairs link. Within a group, linked prompts stand close together."""
    graph = nx.Graph()
    graph.add_nodes_from(clean for clean, _ in pairs)
    graph.add_edges_from([(clean, corrupt) for clean, corrupt in pairs if corrupt in graph])
    groups, seen = [], set[Hashable]()
    for prompt in graph:
        if prompt not in seen:
            groups.append(list(nx.dfs_preorder_nodes(graph, prompt)))
            seen.update(groups[-1])
    return groups


def _whole_groups(groups: list[list[Hashable]], counts: Counter, wanted: np.ndarray) -> dict[Hashable, int] | None:
    """Each prompt's part, or None if whole groups cannot give sizes near those that are wanted."""
    home, room = {}, wanted.copy()
    sized = [(sum(counts[prompt] for prompt in group), group) for group in groups]
    for size, group in sorted(sized, key=lambda item: -item[0]):
        fits = room >= size
        part = int(np.argmax(fits * room / wanted if fits.any() else room))
        home.update(dict.fromkeys(group, part))
        room[part] -= size
    near = (room < wanted) & (abs(room) <= np.maximum(2, wanted / 4))
    return home if near.all() else None


def _cut_groups(groups: list[list[Hashable]], counts: Counter, wanted: np.ndarray) -> dict[Hashable, int]:
    """Each prompt's part, where the parts are filled in turn and a group may run on into the next."""
    prompts = [prompt for group in groups for prompt in group]
    sizes = np.array([counts[prompt] for prompt in prompts])
    parts = np.searchsorted(wanted.cumsum(), sizes.cumsum() - sizes / 2)
    return dict(zip(prompts, parts.tolist(), strict=True))
