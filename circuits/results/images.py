"""Write a figure as an image file: as it looks on a screen, or laid out for a paper."""

from pathlib import Path

from plotly.graph_objects import Figure

from circuits import files
from circuits.results.base import Result
from interventions.core.errors import check_choice

SUFFIXES = ".png", ".svg", ".pdf"
_INCHES = {"column": 3.25, "page": 6.75}  # the widths of a two-column paper
_PIXELS_PER_INCH, _PRINT_DPI = 96, 400
_TEXT, _SMALL_TEXT = 10.7, 9.4  # in pixels, which print as 8 and 7 points


def save_figure(
    figure: Result | Figure,
    path: files.PathLike,
    *,
    width: int | str = 1000,
    scale: float = 2,
    overwrite: bool = False,
) -> Path:
    """Write a figure, or a result's `.plot()`, as `.png`, `.svg` or `.pdf`. It needs the `images` extra, and Chrome.

    Args:
        width: In pixels, or for a paper, `"column"` (3.25 inches) or `"page"` (6.75). A figure for a paper has text
            of 7 to 8 points at that width, and no title, since the caption says what it shows.
        scale: How many pixels of a PNG stand for one of `width`. A PNG for a paper has 400 to the inch instead.
    """
    check_choice("file type", suffix := Path(path).suffix.lower(), SUFFIXES)
    files.check_writable(path, overwrite)
    figure = figure.plot() if isinstance(figure, Result) else figure
    if isinstance(width, str):
        figure, scale = for_paper(figure, width), _PRINT_DPI / _PIXELS_PER_INCH
        width = figure.layout.width
    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError as error:
        raise ValueError("Image files need kaleido. Install it with this command: pip install kaleido") from error
    options = {"format": suffix[1:], "width": width, "height": figure.layout.height or 450}
    try:  # MathJax would come from the network, and would read a prompt between dollar signs as a formula
        content = kaleido.calc_fig_sync(
            figure, opts={**options, "scale": scale if suffix == ".png" else 1}, kopts={"mathjax": False}
        )
    except ChromeNotFoundError as error:
        raise ValueError("Image files need Chrome. Download it with this command: plotly_get_chrome -y") from error
    return files.write(path, content, overwrite)


def for_paper(figure: Figure, width: str) -> Figure:
    """A copy that has its final size, so that the paper need not scale it."""
    check_choice("width", width, _INCHES)
    figure, pixels = Figure(figure), round(_INCHES[width] * _PIXELS_PER_INCH)
    across = len({axis.domain for axis in figure.select_xaxes() if axis.domain})
    if across > 1 and width == "column":
        raise ValueError("This figure has panels side by side, which one column cannot hold. Use width='page'.")
    has_panels = len(list(figure.select_yaxes())) > 1
    height = round((figure.layout.height or 450) * (0.55 if width == "column" else 0.62))
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0, "font_size": _SMALL_TEXT}
    legend["tracegroupgap"] = 0
    margin = {"l": 4, "r": 8, "t": 20 if has_panels else 6, "b": 4}
    figure.update_layout(width=pixels, height=height, title_text="", font_size=_TEXT, legend=legend, margin=margin)
    axes = {"automargin": True, "tickfont_size": _SMALL_TEXT, "title_font_size": _TEXT, "title_standoff": 4}
    figure.update_xaxes(**axes).update_yaxes(**axes)
    bar = {"thickness": 8, "xpad": 2, "tickfont_size": _SMALL_TEXT, "title_font_size": _TEXT}
    for heat in figure.select_traces({"type": "heatmap"}):
        heat.update(colorbar=bar, textfont_size=_SMALL_TEXT)
    for note in figure.layout.annotations:
        note.font.size = _SMALL_TEXT if note.bgcolor else _TEXT
        if note.bgcolor:  # a node of a graph, whose name is shortened from a9.h7 to 9.7
            note.update(borderpad=0, text=note.text.removeprefix("a").replace(".h", "."))
    return figure
