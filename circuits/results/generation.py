"""The texts that a model wrote."""

from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import pandas as pd
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results.base import Result
from circuits.views.texts import token_map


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

    def plot(self) -> Figure:
        """The first texts token by token, shaded by the probability that the model gave each token."""
        words, counts = iter(self.words), (self.tokens >= 0).sum(1).tolist()
        texts = [list(islice(words, count)) for count in counts]
        return token_map(self.prompts, texts, self.log_probs.exp().tolist(), self.title)
