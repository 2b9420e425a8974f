"""MBPA++ (de Masson d'Autume et al. 2019, arXiv 1906.01076): store every text, and adapt to the nearest ones.

Training is fine-tuning, with a rare step on stored texts. To classify a text, a copy of the weights W0 takes a few
steps on its nearest stored texts, with the loss cross-entropy + 0.001 |W - W0|^2. Nearness is that of the first token's
output in the pretrained encoder. So each prediction costs as much as that many steps of training.
"""

import copy
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.continual.comparators import Batch, Comparator, Training, drawn
from circuits.continual.learner import Example, first_tokens
from circuits.continual.sequences import Split
from interventions.core.rows import Tokens
from interventions.tensors.layers import with_flat_memory

_PULL, _MOMENTUM = 0.001, 0.9


class Mbpa(Comparator):
    def build(self, tasks: Sequence[Split]) -> None:
        self._pretrained = (copy.deepcopy(self.encoder).eval().requires_grad_(False),)  # in a tuple, it is no submodule
        self._keys: dict[Tokens, Tensor] = {}
        self._adapts = True

    @property
    def stored(self) -> int:
        return sum(map(len, self.seen))

    def learn(self, training: Training) -> None:
        recipe, rng, plan = self.settings.mbpa, np.random.default_rng([*training.seed, 2]), list[Batch]()
        memory = list(chain(*self.seen[:-1]))
        before = sum(recipe.steps(len(task)) for task in self.seen[:-1])  # the count goes on from task to task
        for done, batch in enumerate(self.epochs(recipe, rng), before + 1):
            plan.append(batch)
            if len(memory) < self.stored:  # a text is stored when it is first met
                memory += batch
            if done % self.settings.replay_every == 0:
                plan.append(drawn(memory, recipe.batch_size, rng))
        self.requires_grad_()
        self.follow(plan, lambda step, batch, rng: self.loss(batch), recipe, training)

    def keys(self, examples: Sequence[Example]) -> Float[Tensor, "example d_model"]:
        if new := [example for example in examples if example.tokens not in self._keys]:
            found = first_tokens(self._pretrained[0], self.tokenizer, new, self.budget)
            self._keys.update(zip((example.tokens for example in new), found, strict=True))
        return torch.stack([self._keys[example.tokens] for example in examples])

    def accuracy(self, examples: Sequence[Example]) -> Float[Tensor, " 2"]:
        count = self.settings.adapted_texts
        if count is None or count >= len(examples):
            return super().accuracy(examples)
        sample = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))[:count]]
        adapted, self._adapts = super().accuracy(sample), False
        try:
            return (super().accuracy(examples) + adapted - super().accuracy(sample)).clamp(0, 100)
        finally:
            self._adapts = True

    @torch.no_grad()
    def predict(self, examples: Sequence[Example]) -> Float[Tensor, "batch label"]:
        """A task that has not been met has no stored texts, so its texts get the plain prediction."""
        logits, known = super().predict(examples), {task[0].classes for task in self.seen}
        adapted = [row for row, example in enumerate(examples) if example.classes in known]
        if not (adapted and self._adapts and self.settings.adaptation_steps):
            return logits
        memory = list(chain(*self.seen))
        distances = torch.cdist(self.keys(examples), self.keys(memory), compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.argsort(stable=True)[:, : self.settings.neighbours].tolist()
        for row in adapted:
            logits[row] = self._adapted(examples[row], [memory[index] for index in nearest[row]])
        return logits

    def _adapted(self, example: Example, neighbours: Batch) -> Float[Tensor, " label"]:
        parameters = list(self.parameters())
        trained = [parameter.detach().clone() for parameter in parameters]
        optimiser = torch.optim.SGD(parameters, self.settings.adaptation_lr, _MOMENTUM, fused=True)
        try:
            for _ in range(self.settings.adaptation_steps):
                for parameter, start in zip(parameters, trained, strict=True):
                    parameter.grad = (parameter.detach() - start).mul_(2 * _PULL)
                with torch.enable_grad(), with_flat_memory(parameters[0].device):
                    for part in self.losses(neighbours):
                        part.backward()
                optimiser.step()
            return self([example])[0]
        finally:
            optimiser.zero_grad()
            for parameter, start in zip(parameters, trained, strict=True):
                parameter.data.copy_(start)
