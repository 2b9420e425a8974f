"""A figure of generated texts."""

from collections.abc import Sequence

import plotly.graph_objects as go

from circuits.views import plots
from interventions.core.rows import common_prefix

_ACROSS, _LINES = 8, 40  # the tokens in a line, and the most lines
_PROMPT, _WORD = 44, 12  # the most characters that are shown
_SHADES = [[0, "#ffffff"], [1, "#6baed6"]]  # light enough for black text


def token_map(
    prompts: Sequence[str], texts: Sequence[Sequence[str]], probabilities: Sequence[Sequence[float]], title: str
) -> go.Figure:
    """Each text's tokens in lines beside its prompt, shaded by their probabilities."""
    lines = [(index, start) for index, words in enumerate(texts) for start in range(0, len(words), _ACROSS)]
    if len(lines) > _LINES:
        lines = lines[:_LINES]
        title += f" (the first {_LINES} lines, from {lines[-1][0] + 1} of {len(texts):,} texts)"
    across = min(_ACROSS, max(map(len, texts)))
    shades, cells, hovers = [], [], []
    for index, start in lines:
        words = [visible(word) for word in texts[index][start : start + across]]
        blanks = across - len(words)
        shades.append([*probabilities[index][start : start + len(words)], *[None] * blanks])
        cells.append([plots.label(cut(word, _WORD)) for word in words] + [""] * blanks)
        hovers.append([f"token {start + n}: '{plots.label(word)}'" for n, word in enumerate(words)] + [""] * blanks)

    heat = go.Heatmap(
        z=shades,
        text=cells,
        texttemplate="%{text}",
        textfont={"size": 11, "color": "#111111"},
        customdata=hovers,
        hovertemplate="%{customdata}<br>probability %{z:.3g}<extra></extra>",
        hoverongaps=False,
        colorscale=_SHADES,
        zmin=0,
        zmax=1,
        xgap=2,
        ygap=2,
        colorbar=plots.colour_bar("probability"),
    )
    figure = plots.styled(go.Figure(heat), title, "new tokens", "", max(240, 130 + 28 * len(lines)))
    firsts = [place for place, (_, start) in enumerate(lines) if start == 0]
    for place in firsts[1:]:
        figure.add_hline(place - 0.5, line={"color": plots.GREY, "width": 0.5})
    names = list(map(plots.label, _names(prompts[: len(firsts)])))
    figure.update_xaxes(showticklabels=False, showgrid=False, zeroline=False)
    return figure.update_yaxes(tickvals=firsts, ticktext=names, autorange="reversed", showgrid=False, zeroline=False)


def visible(text: str) -> str:
    """The text with line breaks and other unprintable characters spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _names(prompts: Sequence[str]) -> list[str]:
    """Short forms of the prompts. Long ones that share a template are shown from just before where they differ."""
    texts = list(map(visible, prompts))
    longest = max(texts, key=len)
    shared = min(common_prefix(longest, text) for text in texts)
    start = min(shared - _PROMPT // 3, len(longest) - _PROMPT + 1)
    return [cut(f"…{text[start:]}" if start > 1 else text, _PROMPT) for text in texts]


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
