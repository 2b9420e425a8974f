"""The course of each edge in a drawing of a graph.

A line that passes behind a node reads as a path through that node. So an edge that would is led around it:

1. Choose where it crosses each row on its way, by dynamic programming over a grid.
2. That puts each node to its left or its right, which leaves it a corridor.
3. Smooth the line within that corridor.

x runs from about 0 to 1, and y counts rows. The nodes' boxes have the size that they take in one column of a paper.
"""

from collections.abc import Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d
from scipy.stats import binom

Points = Float[np.ndarray, "point 2"]
Link = tuple[str, str, str]  # an edge's source, target and key

_PORTS = {"q": -0.016, "k": 0.0, "v": 0.016, "g": 0.032, "in": 0.0}  # where an edge meets its node
AT_THE_SIDE = ("mlp", "embedding")  # the kinds of node that stand in a line on the left
_HALF_WIDTHS, _HALF_HEIGHT = {"mlp": 0.06, "other": 0.085}, 0.38  # of a box, with a margin
_STEPS, _GRID = 8, 120  # the points of a line in each row, and the places at which it may cross a row
_MOST_EDGES = 150  # a larger graph has no room between its nodes
_LANES = 0.06  # the width beside a box over which the lines that pass it spread out
_SHARING = 0.004  # the cost of crossing a row where another edge does. A step sideways costs its square


class _Boxes(NamedTuple):
    x: Float[np.ndarray, " node"]
    y: Float[np.ndarray, " node"]
    half_width: Float[np.ndarray, " node"]

    def beside(self, y: Float[np.ndarray, " point"]) -> np.ndarray:
        """For each height and each box, whether the box reaches that height."""
        return abs(y[:, None] - self.y) < _HALF_HEIGHT

    def cover(self, x: Float[np.ndarray, " point"]) -> np.ndarray:
        return abs(x[:, None] - self.x) < self.half_width


def courses(graph: nx.MultiDiGraph, place: Mapping[str, np.ndarray]) -> dict[Link, Points]:
    """For each edge, the four control points of a Bézier curve, or else the many points of a line around the nodes."""
    links = sorted(graph.edges(keys=True, data=True), key=lambda link: -abs(np.nan_to_num(link[3]["score"])))
    found = {(a, b, key): _controls(place[a], place[b], key, data.get("attention")) for a, b, key, data in links}
    if not 0 < len(links) <= _MOST_EDGES:
        return found

    names, boxes = np.array(list(place)), _boxes(graph, place)
    leftmost = -0.11 if boxes.x.min() == 0 else min(0.05, boxes.x.min())  # MLPs at 0 have a lane to their left
    grid = np.linspace(leftmost, max(1, boxes.x.max()), _GRID)
    crossings = np.zeros((int(boxes.y.max()) + 1, _GRID))
    for (source, target, key), controls in found.items():  # the strongest edges choose first
        if place[target][1] - place[source][1] < 0.5:  # it stays within its row
            continue
        others = _Boxes(*(field[(names != source) & (names != target)] for field in boxes))
        x, y = _bezier(controls, 200).T
        if (others.beside(y) & others.cover(x)).any():
            waypoints = _waypoints(np.column_stack([x, y]), others, grid, crossings)
            found[source, target, key] = _smoothed(waypoints, others)
    return found


def line(course: Points) -> Points:
    """The points through which to draw one of `courses`."""
    return _bezier(course, 17) if len(course) == 4 else course


def _bezier(controls: Points, count: int) -> Points:
    return binom.pmf(np.arange(4), 3, np.linspace(0, 1, count)[:, None]) @ controls


def _controls(start: np.ndarray, end: np.ndarray, key: str, attention: bool) -> Points:
    """A curve that leaves and arrives upright. One between MLPs bows out, and an attention edge arches over its row."""
    if attention:
        height, width = {"q": 0.75, "k": 0.6, "v": 0.45}[key], 0.04 * np.array_equal(start, end)
        offsets = [(0, 0), (-width, height), (width, height), (0, 0)]
    else:
        rise, port = end[1] - start[1], _PORTS[key]
        bow = -0.03 * np.sqrt(rise - 1) if max(start[0], end[0]) == 0 else 2 * port
        offsets = [(0, 0), (bow, 0.3 * rise), (port + bow, -0.3 * rise), (port, 0)]
    return np.stack([start, start, end, end]) + np.array(offsets)


def _boxes(graph: nx.MultiDiGraph, place: Mapping[str, np.ndarray]) -> _Boxes:
    """In a crowded row the boxes are taken to be narrower, so that a gap is left between any two."""
    x, y = np.stack(list(place.values())).T
    wanted = [_HALF_WIDTHS["mlp" if graph.nodes[node]["kind"] in AT_THE_SIDE else "other"] for node in place]
    neighbours = (y[:, None].round() == y.round()) & ~np.eye(len(x), dtype=bool)
    nearest = np.where(neighbours, abs(x[:, None] - x), np.inf).min(1)
    return _Boxes(x, y, np.minimum(wanted, 0.46 * nearest))


def _waypoints(curve: Points, boxes: _Boxes, grid: Float[np.ndarray, " place"], crossings: np.ndarray) -> Points:
    """The ends of the curve, and between them a free place in each row. Those places are added to `crossings`."""
    start, end = curve[0], curve[-1]
    rows = np.arange(round(start[1]) + 1, round(end[1]))
    steps, covered = (grid[:, None] - grid) ** 2, boxes.cover(grid)
    cost, came_from = (grid - start[0]) ** 2, []
    for row in rows:
        blocked = covered[:, boxes.y.round() == row].any(1)
        totals = steps + cost + 100 * blocked + _SHARING * crossings[row]  # from this row's places to the next row's
        came_from.append(totals.argmin(1))
        cost = totals.min(1)

    chosen, points = abs(grid - end[0]).argmin(), [end]
    for row, earlier in zip(rows[::-1], came_from[::-1], strict=True):
        chosen = earlier[chosen]
        crossings[row, max(0, chosen - 1) : chosen + 2] += 1
        points.append(np.array([grid[chosen], row]))
    return np.stack([start, *points[::-1]])


def _smoothed(waypoints: Points, boxes: _Boxes) -> Points:
    """A smooth line near the waypoints, which keeps each box on the side that they have it."""
    (_, bottom), (_, top) = waypoints[0], waypoints[-1]
    y = np.linspace(bottom, top, 1 + round(_STEPS * (top - bottom)))
    x = np.interp(y, waypoints[:, 1], waypoints[:, 0])

    # Each line keeps some of its own distance from a box, or else all would meet at the box's corner.
    passing = np.interp(boxes.y.round(), waypoints[:, 1].round(), waypoints[:, 0])
    distance = abs(passing - boxes.x).clip(boxes.half_width, boxes.half_width + _LANES)
    on_left, beside = boxes.x < passing, boxes.beside(y)
    low = np.where(beside & on_left, boxes.x + distance, -np.inf).max(1)
    high = np.where(beside & ~on_left, boxes.x - distance, np.inf).min(1)
    low[[0, -1]] = high[[0, -1]] = x[[0, -1]]
    for width in 4, 3, 2, 2, 1.5, 1.5, 1, 1, 1:
        x = gaussian_filter1d(x, width, mode="nearest").clip(low, high)
    x[1:-1] = gaussian_filter1d(x, 1, mode="nearest")[1:-1]  # the boxes' margins leave room to round the corners
    return np.column_stack([x, y])
