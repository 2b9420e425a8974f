"""Figures as image files, which kaleido draws in a headless Chrome."""

from pathlib import Path

from plotly.graph_objects import Figure

from circuits import files
from circuits.results.base import Result
from interventions.errors import check_choice

SUFFIXES = ".png", ".svg", ".pdf"


def save_figure(
    figure: Result | Figure, path: files.PathLike, *, width: int = 1000, scale: float = 2, overwrite: bool = False
) -> Path:
    """Write a figure, or a result's `.plot()`, as `.png`, `.svg` or `.pdf`. It needs the `images` extra, and Chrome.

    `width` is in points, and a PNG has `scale` pixels to each.
    """
    check_choice("file type", suffix := Path(path).suffix.lower(), SUFFIXES)
    files.check_writable(path, overwrite)
    figure = figure.plot() if isinstance(figure, Result) else figure
    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError as error:
        raise ValueError("Image files need kaleido. Install the extra, with pip install '.[images]'.") from error
    options = {"format": suffix[1:], "width": width, "height": figure.layout.height or 450}
    try:  # MathJax would come from the network, and would read a prompt between dollar signs as a formula
        content = kaleido.calc_fig_sync(
            figure, opts={**options, "scale": scale if suffix == ".png" else 1}, kopts={"mathjax": False}
        )
    except ChromeNotFoundError as error:
        raise ValueError("Image files need Chrome or Chromium. Install one, or run plotly_get_chrome.") from error
    return files.write(path, content, overwrite)
