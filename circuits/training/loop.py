"""The one loop that trains weights: AdamW with warm-up, linear decay and clipping, on `accelerate`.

A step's batch and dropout follow from the seed and the step's number alone, so a resumed run repeats an unbroken one.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real

import numpy as np
import torch
from accelerate import Accelerator
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.experiments.checkpoints import Checkpoint
from circuits.experiments.progress import progress_bar
from interventions import memory
from interventions.errors import check_count
from interventions.memory import Budget
from interventions.onednn import without_onednn

Loss = Callable[[Int[np.ndarray, " example"], np.random.Generator], Float[Tensor, ""] | Iterable[Float[Tensor, ""]]]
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

    def rate(self, step: int, steps: int) -> float:
        rising = math.ceil(self.warmup * steps)
        return self.lr * ((step + 1) / rising if step < rising else (steps - step) / (steps - rising))


@dataclass
class Validation:
    """`measure` gives a loss after each epoch. Training ends in the best state, after `patience` epochs without one."""

    measure: Callable[[], float]
    patience: int | None = None
    losses: list[float] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    def check(self, module: nn.Module, trained: dict[str, nn.Parameter]) -> None:
        module.eval()
        with torch.no_grad():
            loss = self.measure()
        module.train()
        if loss < min(self.losses, default=math.inf):
            self.best = {name: parameter.detach().to("cpu", copy=True) for name, parameter in trained.items()}
        self.losses.append(loss)

    @property
    def exhausted(self) -> bool:
        return bool(self.losses) and len(self.losses) - 1 - int(np.argmin(self.losses)) >= (self.patience or math.inf)


@torch.inference_mode(False)
def fit(
    module: nn.Module,
    loss: Loss,
    examples: int,
    recipe: Recipe,
    *,
    seed: Sequence[int] = (0,),
    adjust: Callable[[list[nn.Parameter], np.random.Generator], None] | None = None,
    validation: Validation | None = None,
    stepped: Callable[[int], None] = lambda steps: None,
    saved: Checkpoint | None = None,
    budget: Budget | None = None,
    label: str | None = None,
) -> list[float]:
    """Train those of the module's parameters that require gradients, in place, and give each step's loss.

    `loss` gets the indices of a batch, and a generator for any further draws. It may yield the loss in parts, each of
    which is differentiated before the next is computed. `adjust` may change the gradients before they are clipped.
    `stepped` is told how many steps are done, before each and after the last. If `loss` sizes its parts by a `budget`,
    a step that runs out of memory is repeated in smaller ones.
    Until the end, the state is kept in `saved` under names that start with `fit `.
    """
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    parameters, steps = list(trained.values()), recipe.steps(examples)
    what, size = f"Training {sum(p.numel() for p in parameters):,} values", 3 * sum(p.nbytes for p in parameters)
    memory.require(size, parameters[0].device, what, "Train fewer parts, or a smaller model.")
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "decays": decays} for decays in (True, False)
    ]
    adam = torch.optim.AdamW([group for group in groups if group["params"]], betas=_BETAS, fused=True)
    accelerator = Accelerator(device_placement=False)
    optimiser = accelerator.prepare_optimizer(adam)
    saved = saved or Checkpoint()
    losses, updating = _restore(trained, adam, validation, saved), False
    devices = [parameters[0].device] if parameters[0].is_cuda else []

    def gradient(step: int) -> float:
        epoch, index = divmod(step, steps // recipe.epochs)
        order = np.random.default_rng([*seed, 0, epoch]).permutation(examples)
        rng, total = np.random.default_rng([*seed, 1, step]), parameters[0].new_zeros(())
        module.zero_grad()
        _seed_dropout(int(rng.integers(2**63)), devices)
        with accelerator.autocast(), without_onednn(parameters[0]):
            parts = loss(order[index * recipe.batch_size :][: recipe.batch_size], rng)
            for part in [parts] if isinstance(parts, Tensor) else parts:
                with torch.autocast(part.device.type, enabled=False):
                    accelerator.backward(part)
                total += part.detach()
        if adjust is not None:
            adjust(parameters, rng)
        norm = accelerator.clip_grad_norm_(parameters, recipe.clip)
        if not total.isfinite() or not (norm.isfinite() or accelerator.scaler):
            raise FloatingPointError(
                f"The loss or its gradient is not finite at step {step + 1}. Any checkpoint holds an earlier "
                "step. Lower lr, or train in float32."
            )
        return float(total)

    with torch.random.fork_rng(devices), torch.enable_grad(), progress_bar(label, steps, len(losses)) as bar:
        module.train()
        try:
            while True:
                stepped(len(losses))
                if validation is not None and len(validation.losses) < len(losses) * recipe.epochs // steps:
                    validation.check(module, trained)
                if len(losses) == steps or (validation is not None and validation.exhausted):
                    break
                step = partial(gradient, len(losses))
                value, updating = budget.retried(step) if budget else step(), True
                _schedule(adam, recipe, len(losses), steps)
                optimiser.step()
                module.zero_grad()
                losses.append(value)
                updating = False
                if saved.due():
                    saved.update(**_state(trained, adam, validation, losses))
                bar.set_postfix_str(f"loss {np.mean(losses[-10:]):.3g}", refresh=False)
                bar.update()
        except KeyboardInterrupt:
            if saved.path is not None and not updating:
                saved.update(**_state(trained, adam, validation, losses))
            raise
        finally:
            module.eval()
            module.zero_grad()
    for name, best in validation.best.items() if validation is not None else ():
        trained[name].data.copy_(best)
    saved.state = {name: value for name, value in saved.state.items() if not name.startswith("fit ")}
    return losses


def _seed_dropout(seed: int, devices: Sequence[torch.device]) -> None:
    for generator in [torch.default_generator, *(torch.cuda.default_generators[device.index] for device in devices)]:
        generator.manual_seed(seed)


def _schedule(adam: torch.optim.AdamW, recipe: Recipe, step: int, steps: int) -> None:
    """Torch always corrects the moments' bias. These factors cancel that, and leave the weight decay as it is."""
    first, second = (1.0, 1.0) if recipe.bias_correction else (1 - beta ** (step + 1) for beta in _BETAS)
    scale = first / math.sqrt(second)
    for group in adam.param_groups:
        group.update(lr=recipe.rate(step, steps) * scale, eps=recipe.eps / math.sqrt(second))
        group["weight_decay"] = recipe.weight_decay * group["decays"] / scale


def _state(
    trained: dict[str, nn.Parameter], adam: torch.optim.AdamW, validation: Validation | None, losses: list[float]
) -> dict[str, object]:
    state: dict[str, object] = {
        f"fit {part} {name}": value.detach().to("cpu", copy=True)
        for name, parameter in trained.items()
        for part, value in {"weight": parameter, **adam.state[parameter]}.items()
    }
    if validation is not None:
        state |= {f"fit best {name}": value for name, value in validation.best.items()}
        state["fit validation"] = list(validation.losses)
    return {**state, "fit losses": list(losses)}


def _restore(
    trained: dict[str, nn.Parameter], adam: torch.optim.AdamW, validation: Validation | None, saved: Checkpoint
) -> list[float]:
    for key, value in saved.state.items():
        match key.split(" ", 2):
            case ["fit", "weight", name]:
                trained[name].data.copy_(value)
            case ["fit", "validation"] if validation is not None:
                validation.losses = list(value)
            case ["fit", "best", name] if validation is not None:
                validation.best[name] = value
            case ["fit", part, name]:
                adam.state[trained[name]][part] = value.to(trained[name].device, copy=True)
    return list(saved.state.get("fit losses", ()))
