"""The layout of a figure in a narrow window, with its panels one above another."""

import textwrap

import numpy as np
from plotly.graph_objects import Figure, Layout

_GAP = 115  # pixels between two panels, for the axis of one and the title of the next
_TITLE, _LINE = 42, 18  # the characters in a line of the title, and its pixels


def stacked(figure: Figure) -> Layout | None:
    """A copy of the layout in which each panel has the whole width. It is None if no panels stand side by side."""
    used = {trace.xaxis or "x" for trace in figure.data}  # the last row of a grid may not be full
    axes = [(x, figure.layout[x.anchor.replace("y", "yaxis")]) for x in figure.select_xaxes() if x.domain and x.anchor]
    panels = [(x, y) for x, y in axes if y.anchor in used]
    if len({x.domain for x, _ in panels}) < 2:
        return None

    layout = Layout(figure.layout)
    inner = layout.height - layout.margin.t - layout.margin.b
    heights = [np.ptp(y.domain) * inner for _, y in panels]
    total = sum(heights) + _GAP * (len(panels) - 1)
    if layout.legend.y is not None and layout.legend.y < 0:  # it keeps its distance under the last panel
        layout.legend.y *= inner / total

    lines = textwrap.wrap(layout.title.text or "", _TITLE, break_long_words=False)
    layout.title.text = "<br>".join(lines)
    layout.margin.t += 2 * _LINE * len(lines[1:])  # a title starts in the middle of the margin
    layout.height = total + layout.margin.t + layout.margin.b

    top = 1.0
    for (x, y), height in zip(panels, heights, strict=True):
        layout[x.plotly_name].domain = 0, 1
        layout[y.plotly_name].update(domain=(max(0, top - height / total), top), showticklabels=True)
        for old, new in zip(figure.layout.annotations, layout.annotations, strict=True):
            if old.xref == "paper" and np.allclose([old.x, old.y], [np.mean(x.domain), y.domain[1]]):  # its title
                new.update(x=0.5, y=top)
        top -= (height + _GAP) / total
    return layout
