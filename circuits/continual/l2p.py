"""L2P (Wang et al. 2022, arXiv 2112.08654): a frozen encoder, and learned prompts from which each text chooses.

A text's query is its first token's output without prompts. The prompts whose keys have the highest cosine with it are
put before the text, and the mean output over them is classified. The loss is the cross-entropy less the chosen cosines.
It stores no texts, and is not told the task. The paper is about images, so this form for text is ours.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.continual.comparators import Comparator, Training
from circuits.continual.learner import Example, first_tokens, own_class_loss
from circuits.continual.sequences import Split
from interventions.core.rows import Tokens

_POOL, _LENGTH, _CHOSEN = 10, 10, 4
_DISSIMILAR_POOL = 20  # or more, if that does not give each task prompts of its own


class L2p(Comparator):
    is_plain = False

    def build(self, tasks: Sequence[Split]) -> None:
        pool = max(_DISSIMILAR_POOL, _CHOSEN * len(tasks)) if self.settings.dissimilar else _POOL
        self.prompts = nn.Parameter(0.01 * torch.rand(pool, _LENGTH, self.width))
        self.keys = nn.Parameter(0.01 * torch.rand(pool, self.width))
        self._queries: dict[Tokens, Tensor] = {}

    def train(self, mode: bool = True) -> Self:
        """The frozen encoder never has dropout, so a text's query is always the same."""
        super().train(mode)
        self.encoder.eval()
        return self

    def choose(self, examples: Sequence[Example]) -> tuple[Int[Tensor, "batch chosen"], Float[Tensor, "batch chosen"]]:
        """Each text's own prompts, and the cosines of their keys."""
        if new := [example for example in examples if example.tokens not in self._queries]:
            found = first_tokens(self.encoder, self.tokenizer, new, self.budget)
            self._queries.update(zip((example.tokens for example in new), found, strict=True))
        queries = torch.stack([self._queries[example.tokens] for example in examples]).to(self.keys)
        cosines = F.normalize(queries) @ F.normalize(self.keys).T
        chosen = cosines.topk(_CHOSEN).indices
        if self.training and self.settings.dissimilar:
            chosen = (torch.arange(_CHOSEN, device=chosen.device) + _CHOSEN * (len(self.seen) - 1)).expand_as(chosen)
        return chosen, cosines.gather(1, chosen)

    def forward(self, examples: Sequence[Example]) -> Float[Tensor, "batch label"]:
        prompts, inputs = self.prompts[self.choose(examples)[0]].flatten(1, 2), self._inputs(examples)
        inputs["attention_mask"] = F.pad(inputs["attention_mask"], (prompts.shape[1], 0), value=1)

        def prepended(module: nn.Module, given: object, embeddings: Tensor) -> Tensor:
            return torch.cat([prompts.to(embeddings), embeddings], 1)

        with self.encoder.embeddings.register_forward_hook(prepended):
            hidden = self.encoder(**inputs).last_hidden_state
        return self.head.classes(hidden[:, : prompts.shape[1]].mean(1))

    def loss(self, examples: Sequence[Example]) -> Float[Tensor, ""]:
        pull = self.choose(examples)[1].sum(1).mean()
        return own_class_loss(self(examples), examples) - (0.5 if self.settings.dissimilar else 1) * pull

    def learn(self, training: Training) -> None:
        self.requires_grad_()
        self.encoder.requires_grad_(False)
        self._queries.clear()
        self.choose(self.seen[-1])  # all at once, so that a resumed run rounds its queries in the same way
        plan = self.epochs(self.settings.l2p, np.random.default_rng([*training.seed, 2]))
        self.follow(plan, lambda step, batch, rng: self.loss(batch), self.settings.l2p, training)
