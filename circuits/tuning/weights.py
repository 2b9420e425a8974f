"""Train weights with AdamW, warm-up, linear decay and clipping, on `accelerate`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from accelerate import Accelerator
from jaxtyping import Float
from torch import Tensor, nn

from circuits import processes
from circuits.runs.checkpoints import Checkpoint
from circuits.runs.training import Batch, Epochs, Item, Trainer, Validation, Values, checked, train
from interventions.core.errors import check_count
from interventions.tensors import memory
from interventions.tensors.layers import with_flat_memory
from interventions.tensors.memory import Budget

_BETAS = 0.9, 0.999


@dataclass(frozen=True)
class Recipe:
    """How to train. `warmup` is a share of the steps, and `clip` the largest norm of the gradient.

    Biases and norms get no weight decay. Without `bias_correction`, as in BERT's own optimiser, early steps are
    several times larger.
    """

    lr: float
    epochs: int = 3
    batch_size: int = 32
    weight_decay: float = 0.01
    warmup: float = 0.06
    clip: float = 1.0
    eps: float = 1e-6
    bias_correction: bool = True

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        for name, value in {"lr": self.lr, "clip": self.clip, "eps": self.eps}.items():
            if not (isinstance(value, Real) and value > 0):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
        if not (0 <= self.warmup < 1 and self.weight_decay >= 0):
            raise ValueError("warmup must be a share from 0 to below 1, and weight_decay at least 0.")

    def steps(self, examples: int) -> int:
        return self.epochs * math.ceil(examples / self.batch_size)

    def batches(self, examples: Sequence[Item], seed: Sequence[int] = (0,)) -> Epochs[Item]:
        return Epochs(examples, self.batch_size, self.steps(len(examples)), seed)

    def rate(self, step: int, steps: int) -> float:
        rising = math.ceil(self.warmup * steps)
        return self.lr * ((step + 1) / rising if step < rising else (steps - step) / (steps - rising))


@torch.inference_mode(False)
def fit(
    module: nn.Module,
    loss: Callable[[Batch, np.random.Generator], Iterable[Float[Tensor, ""]]],
    batches: Sequence[Batch],
    recipe: Recipe,
    *,
    seed: Sequence[int] = (0,),
    adjust: Callable[[Batch, np.random.Generator], None] | None = None,
    validation: Validation | None = None,
    stepped: Callable[[int], None] = lambda steps: None,
    saved: Checkpoint | None = None,
    budget: Budget | None = None,
    label: str | None = None,
    keep_state: bool = False,
) -> list[float]:
    """Train those of the module's parameters that require gradients, in place, and return each step's loss.

    Args:
        loss: Gets a batch, and a generator for any further draws. It yields the loss in parts, each of which is
            differentiated before the next is computed.
        batches: One for each step, as from `recipe.batches`.
        adjust: Gets the same as `loss`, and may change the gradients before they are clipped.
        stepped: Is told how many steps are done, before each step and after the last.
        budget: If `loss` sizes its parts by this, a step that runs out of memory is repeated in smaller parts.
        keep_state: Leave the last step's state in `saved`, so that a failure after training loses nothing.
    """
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    parameters, steps = list(trained.values()), len(batches)
    what, size = f"Training {sum(p.numel() for p in parameters):,} values", 3 * sum(p.nbytes for p in parameters)
    memory.require(size, parameters[0].device, what, "Train fewer parts, or a smaller model.")
    groups = [{"params": [p for p in parameters if (p.ndim > 1) == decay], "decays": decay} for decay in (True, False)]
    adam = torch.optim.AdamW([group for group in groups if group["params"]], betas=_BETAS, fused=True)
    accelerator = Accelerator(device_placement=False)
    accelerated = accelerator.prepare_optimizer(adam)
    device = parameters[0].device

    def attempt(batch: Batch, rng: np.random.Generator) -> Values:
        total = parameters[0].new_zeros(())
        module.train().zero_grad()
        _seed_dropout(int(rng.integers(2**63)), device)
        with accelerator.autocast(), with_flat_memory(device):
            for part in loss(batch, rng):
                with torch.autocast(part.device.type, enabled=False):
                    accelerator.backward(part)
                total += part.detach()
        if adjust is not None:
            adjust(batch, rng)
        norm = accelerator.clip_grad_norm_(parameters, recipe.clip)
        return {"losses": total if accelerator.scaler else checked(total, norm)}  # a scaler skips a step that overflows

    def backward(step: int, batch: Batch, rng: np.random.Generator) -> Values:
        return budget.retried(lambda: attempt(batch, deepcopy(rng))) if budget else attempt(batch, rng)

    def update(step: int) -> None:
        _schedule(adam, recipe, step, steps)
        accelerated.step()

    def between_steps(done: int) -> None:
        module.eval()  # validation is without dropout
        stepped(done)

    trainer = Trainer(trained, adam, backward, update, between_steps, accelerator.scaler)
    saved = saved or Checkpoint()
    with _keeping_the_users_seed(device):
        try:
            return train(trainer, batches, saved, label, seed, validation, keep_state)["losses"]
        finally:
            module.eval().zero_grad()


@contextmanager
def mixed_precision() -> Iterator[None]:
    """Run a forward pass in the precision that `accelerate` is set to train in. By default that changes nothing."""
    with processes.alone(), Accelerator(device_placement=False).autocast():
        yield


def _keeping_the_users_seed(device: torch.device) -> AbstractContextManager[None]:
    seeded = device.type in ("cuda", "mps")
    return torch.random.fork_rng([device], device_type=device.type) if seeded else torch.random.fork_rng([])


def _seed_dropout(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def _schedule(adam: torch.optim.AdamW, recipe: Recipe, step: int, steps: int) -> None:
    """Torch always corrects the moments' bias. These factors cancel that, and leave the weight decay as it is."""
    first, second = (1.0, 1.0) if recipe.bias_correction else (1 - beta ** (step + 1) for beta in _BETAS)
    scale = first / math.sqrt(second)
    for group in adam.param_groups:
        group.update(lr=recipe.rate(step, steps) * scale, eps=recipe.eps / math.sqrt(second))
        group["weight_decay"] = recipe.weight_decay * group["decays"] / scale
