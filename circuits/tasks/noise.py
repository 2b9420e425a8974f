"""Noise on some tokens' embeddings, which is the corruption of causal tracing (Meng et al. 2022, arXiv 2202.05262).

noise = scale * sigma * a standard normal draw, for each entry of each chosen token's embedding

Here sigma is the standard deviation of the model's whole embedding matrix. The paper takes that of its subjects'
embeddings, which would make a prompt's result depend on the other prompts.
"""

import math
import sys
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, TypedDict

from interventions.core.positions import position_set
from interventions.core.rows import Noise, Tokens
from interventions.core.slots import Slots

_OF_ENCODERS = "text_a", "text_b"  # slots that a prompt gets only when it meets an encoder


class Recipe(TypedDict):
    """The noise of one pair, for any model. `sample` tells the draws for one prompt apart."""

    positions: str
    scale: float
    seed: int
    sample: int


def checked_recipe(recipe: Any, slots: Collection[str]) -> Recipe:
    """The recipe in plain values, for a prompt that has these slots."""
    if not isinstance(recipe, Mapping) or recipe.keys() != Recipe.__annotations__.keys():
        raise ValueError(f"The noise is {recipe!r:.80}, which is not what task.noised writes. Make the task with that.")
    position_set(recipe["positions"], sys.maxsize, [*slots, *set(_OF_ENCODERS) & {str(recipe["positions"])}])
    scale = recipe["scale"]
    if isinstance(scale, bool) or not isinstance(scale, Real) or not 0 < float(scale) < math.inf:
        raise ValueError(f"scale must be a number above 0, in standard deviations of the embeddings, not {scale!r}.")
    for name in "seed", "sample":
        if not isinstance(recipe[name], Integral) or recipe[name] < 0:
            raise ValueError(f"{name} must be a whole number of at least 0, not {recipe[name]!r}.")
    return Recipe(
        positions=str(recipe["positions"]), scale=float(scale), seed=int(recipe["seed"]), sample=int(recipe["sample"])
    )


def noise_of(recipe: Recipe, tokens: Tokens, slots: Slots, deviation: float) -> Noise:
    """A prompt's noise in a model whose embeddings have this `deviation`. No other prompt affects the draw."""
    positions = position_set(recipe["positions"], len(tokens), slots).within(len(tokens), slots)
    return Noise(tuple(positions), recipe["scale"] * deviation, (recipe["seed"], recipe["sample"], *tokens))
