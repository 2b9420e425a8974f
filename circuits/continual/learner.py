"""A Hugging Face encoder under one head for all tasks' classes.

In the Prescale head, each class pools the tokens with attention of its own.

    A[c] = softmax over real tokens of V[c] . f(H) / sqrt(d)        logit[c] = V[c] . sum_t A[c, t] H[t] + b[c]

V and b are a linear classifier's, and the affine map f starts at zero, so pooling starts as the plain mean.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from circuits.continual.sequences import Split
from circuits.files import PathLike
from circuits.runs.texts import step_parts
from circuits.tuning.weights import mixed_precision
from interventions.core.errors import UnsupportedModel, check_choice
from interventions.core.rows import Tokens
from interventions.hooks.attention_sinks import common_ids
from interventions.model import Classifier, FirstToken, encoder_inputs, load, load_trainable, quietly
from interventions.model.loading.pretrained import write_pretrained
from interventions.tensors.devices import own_turn
from interventions.tensors.memory import Budget, batched

_BATCH = 32  # texts at once, where no gradient is taken


@dataclass(frozen=True)
class Example:
    """`target` is among `classes`, the task's own. `features` are the encoder's output, if that is cached."""

    tokens: Tokens
    target: int
    classes: range
    features: Float[Tensor, "pos d_model"] | None = None


class Learner(nn.Module):
    """`pooling` is one of `Prescale`'s, or None for a linear classifier of the first token.

    Attributes:
        needs_task: Whether it must be told each text's task, so that it has no accuracy among all classes.
        is_plain: Whether it is only an encoder under a head, which `classifier` needs.
    """

    needs_task, is_plain = False, True

    def __init__(self, encoder: Any, tokenizer: Any, tasks: Sequence[Split], pooling: str | None, seed: int) -> None:
        super().__init__()
        self.encoder, self.tokenizer, self.budget = encoder, tokenizer, Budget(encoder.device)
        self.labels = [f"{task.name}: {label}" for task in tasks for label in task.classes]
        weight = np.random.default_rng(seed).normal(0, 0.02, (len(self.labels), encoder.config.hidden_size))
        classes = nn.utils.skip_init(nn.Linear, *weight.shape[::-1], device=encoder.device)
        classes.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.zeros_like(classes.bias)})
        self.head = Prescale(classes, pooling, common_ids(tokenizer, False)) if pooling else FirstToken(classes)
        self.eval()

    @classmethod
    def of(
        cls,
        model: PathLike,
        tasks: Sequence[Split],
        pooling: str | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> "Learner":
        """A pretrained encoder under a new head."""
        return cls(*load_trainable(model, device), tasks, pooling, seed)

    def forward(self, examples: Sequence[Example]) -> Float[Tensor, "batch label"]:
        inputs = self._inputs(examples)
        if cached := [example.features for example in examples if example.features is not None]:
            hidden = pad_sequence(cached, batch_first=True).to(self.encoder.device)
        else:
            hidden = self.encoder(**inputs).last_hidden_state
        return self.head(hidden, inputs["input_ids"], inputs["attention_mask"].bool())

    def loss(self, examples: Sequence[Example]) -> Float[Tensor, ""]:
        return own_class_loss(self(examples), examples)

    def losses(self, examples: Sequence[Example]) -> Iterator[Float[Tensor, ""]]:
        """`loss` in parts that sum to it. A part has texts of similar length, so little is spent on padding."""
        for part in step_parts(examples, self.budget):
            yield self.loss(part) * (len(part) / len(examples))

    @torch.no_grad()
    def predict(self, examples: Sequence[Example]) -> Float[Tensor, "batch label"]:
        """The logits by which texts are classified in a test."""
        with mixed_precision():
            return self(examples).to(self.encoder.dtype)

    @own_turn()
    @torch.no_grad()
    def accuracy(self, examples: Sequence[Example]) -> Float[Tensor, " 2"]:
        """The percentage right among the task's classes, and among all."""

        def right(batch: Sequence[Example]) -> Iterator[Bool[Tensor, "2 batch"]]:
            logits = self.predict(batch).cpu()
            guesses = torch.stack([_within(logits, batch), logits]).argmax(-1)
            yield guesses == guesses.new_tensor([example.target for example in batch])

        ordered = sorted(examples, key=lambda example: len(example.tokens))
        found = 100 * torch.cat(list(self.budget.each(batched(ordered, _BATCH), right)), 1).double().mean(1)
        return found * found.new_tensor([1, torch.nan]) if self.needs_task else found

    @own_turn()
    @torch.no_grad()
    def with_features(self, examples: Sequence[Example]) -> list[Example]:
        """The examples with the encoder's present output, without dropout."""

        def encoded(batch: Sequence[Example]) -> list[Example]:
            with mixed_precision():
                hidden = self.encoder(**self._inputs(batch)).last_hidden_state.to("cpu", self.encoder.dtype)
            return [replace(each, features=x[: len(each.tokens)]) for each, x in zip(batch, hidden, strict=True)]

        order = np.argsort([len(example.tokens) for example in examples], kind="stable")
        found = list(self.budget.each(batched([examples[index] for index in order], _BATCH), encoded))
        return [found[index] for index in order.argsort()]

    @own_turn()
    def classifier(self) -> Classifier:
        """The encoder as it now is, copied into TransformerLens under the same head, for any method to analyse."""
        if not self.is_plain:
            raise UnsupportedModel(
                "This method puts prompts or modules inside its encoder, which a Classifier cannot hold. Analyse a "
                "method that changes only the weights, such as 'finetune' or 'idbr'."
            )
        with tempfile.TemporaryDirectory() as folder, quietly():
            write_pretrained(self.encoder, folder)
            self.tokenizer.save_pretrained(folder)
            encoder = load(folder, device=self.encoder.device)
        encoder.cfg.model_name = self.encoder.name_or_path
        return Classifier(encoder, self.head, self.labels).eval()

    def _inputs(self, examples: Sequence[Example]) -> dict[str, Int[Tensor, "batch pos"]]:
        return encoder_inputs(self.encoder, self.tokenizer, [example.tokens for example in examples])


@torch.no_grad()
def first_tokens(
    encoder: Any, tokenizer: Any, examples: Sequence[Example], budget: Budget
) -> Float[Tensor, "example d_model"]:
    """An encoder's output at each text's first token, on the CPU."""

    def encoded(batch: Sequence[Example]) -> list[Tensor]:
        inputs = encoder_inputs(encoder, tokenizer, [example.tokens for example in batch])
        return [encoder(**inputs).last_hidden_state[:, 0].cpu()]

    return torch.cat(list(budget.each(batched(examples, _BATCH), encoded)))


def own_class_loss(logits: Float[Tensor, "batch label"], examples: Sequence[Example]) -> Float[Tensor, ""]:
    """The cross-entropy over each example's own task's classes."""
    targets = torch.tensor([example.target for example in examples], device=logits.device)
    return F.cross_entropy(_within(logits, examples), targets)


def _within(logits: Float[Tensor, "batch label"], examples: Sequence[Example]) -> Float[Tensor, "batch label"]:
    outside = [[label not in example.classes for label in range(logits.shape[1])] for example in examples]
    return logits.masked_fill(torch.tensor(outside, device=logits.device), -torch.inf)


class Prescale(nn.Module):
    """`pooling` is `"learned"`, or an ablation: `"uniform"` is the mean, and `"sink"` attends to `common` ids alone."""

    def __init__(
        self, classes: nn.Linear, pooling: str = "learned", common: Iterable[int] = (), dropout: float = 0.1
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, ("learned", "uniform", "sink"))
        self.classes, self.pooling, self.common, self.dropout = classes, pooling, list(common), nn.Dropout(dropout)
        if pooling != "uniform":
            self.weight = nn.Parameter(classes.weight.new_zeros(classes.in_features, classes.in_features))
            self.bias = nn.Parameter(classes.weight.new_zeros(classes.in_features))

    def attention(
        self, hidden: Float[Tensor, "batch pos d"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos label"]:
        queries, scores = self.classes.weight, hidden.new_zeros(*real.shape, 1)
        if self.pooling != "uniform":  # V f(H) as (V W) H, which is cheaper by the width over the classes
            scores = (hidden @ (queries @ self.weight).T + queries @ self.bias) / hidden.shape[-1] ** 0.5
        if self.pooling == "sink":
            real = real & (torch.isin(tokens, tokens.new_tensor(self.common)) | (real.cumsum(1) == 1))
        return scores.masked_fill(~real[..., None], -torch.inf).softmax(1).expand(-1, -1, len(queries))

    def forward(
        self, hidden: Float[Tensor, "batch pos d"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch label"]:
        weights = self.dropout(self.attention(hidden, tokens, real))
        return (weights * (hidden @ self.classes.weight.T)).sum(1) + self.classes.bias
