"""The texts that a model wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.results import plots
from circuits.results.base import Result
from circuits.tasks.tokenizing import visible
from interventions.core.rows import common_prefix

_ACROSS, _LINES = 8, 40  # the tokens in a line, and the most lines
_PROMPT, _WORD = 44, 12  # the most characters that are shown
_SHADES = [[0, "#ffffff"], [1, "#6baed6"]]  # light enough for black text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Generation(Result, list[str]):
    """The list of new texts, one for each prompt, which is also a result with a table, a figure and a file.

    Attributes:
        stopped: Whether a text came to its end, and was not cut off by `max_new_tokens`.
        tokens: The new ids, with the one that ended the text. After that, a row holds -1.
        log_probs: Each token's log-probability under the hooks, before any temperature. After the end it is NaN.
        words: The text of every new token, one prompt after another.
    """

    prompts: Annotated[tuple[str, ...], "prompt"]
    texts: Annotated[tuple[str, ...], "prompt"]
    stopped: Bool[Tensor, " prompt"]
    tokens: Int[Tensor, "prompt step"]
    log_probs: Float[Tensor, "prompt step"]
    words: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.words) != (self.tokens >= 0).sum():
            raise ValueError(f"the field words has {len(self.words)} entries, not one for each token")
        self.extend(self.texts)

    def to_frame(self) -> pd.DataFrame:
        """The columns are `prompt`, `text`, its number of `tokens`, their summed `log_prob`, and `stopped`."""
        counts, log_prob = (self.tokens >= 0).sum(1).numpy(), self.log_probs.nansum(1).numpy()
        numbers = {"tokens": counts, "log_prob": log_prob, "stopped": self.stopped.numpy()}
        return pd.DataFrame({"prompt": self.prompts, "text": self.texts, **numbers})

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().head(rows)

    def columns_explained(self) -> dict[str, str]:
        return {
            "prompt": "What the model was given.",
            "text": "What it wrote.",
            "tokens": "How many tokens it wrote.",
            "log_prob": "The sum of their log-probabilities.",
            "stopped": "Whether the text came to its end by itself.",
        }

    def notes(self) -> list[str]:
        temperature = self.settings["temperature"]
        how = f"Sampled at temperature {temperature:g} with seed {self.seed}" if temperature else "Decoded greedily"
        return [f"{how}, for {len(self.texts):,} prompts. A text that has not stopped was cut off at max_new_tokens."]

    def plot(self) -> go.Figure:
        """The first texts token by token, shaded by the probability that the model gave each token."""
        words, counts = iter(self.words), (self.tokens >= 0).sum(1).tolist()
        texts = [list(islice(words, count)) for count in counts]
        return token_map(self.prompts, texts, self.log_probs.exp().tolist(), self.title)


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
        cells.append([plots.label(plots.cut(word, _WORD)) for word in words] + [""] * blanks)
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


def _names(prompts: Sequence[str]) -> list[str]:
    """Short forms of the prompts. Long ones that share a template are shown from just before where they differ."""
    texts = list(map(visible, prompts))
    longest = max(texts, key=len)
    shared = min(common_prefix(longest, text) for text in texts)
    start = min(shared - _PROMPT // 3, len(longest) - _PROMPT + 1)
    return [plots.cut(f"…{text[start:]}" if start > 1 else text, _PROMPT) for text in texts]
