"""The scales of the continual-learning study, and the work that each takes."""

from dataclasses import dataclass, replace

from circuits.continual.comparators import Comparators
from circuits.continual.methods import METHODS, TUNING, Settings
from circuits.tuning.weights import Recipe

MAIN = "finetune", "probe_finetune", "prescale"


@dataclass(frozen=True)
class Preset:
    """`train` is the texts for each class, `test` for each task, and `measured` those of each task for sinks.

    `rivals` are other encoders that learn the same tasks, by the three main methods.
    """

    methods: tuple[str, ...]
    tasks: int | None
    orders: int
    train: int
    test: int | None
    measured: int
    settings: Settings
    rivals: tuple[str, ...] = ()


def _small(epochs: int, batch_size: int, max_length: int) -> Settings:
    published, size = Comparators(), {"epochs": epochs, "batch_size": batch_size}
    probe = Recipe(1e-3, 3, batch_size, bias_correction=False)
    tune = {kind: replace(recipe, epochs=epochs, batch_size=batch_size) for kind, recipe in TUNING.items()}
    recipes = {name: replace(getattr(published, name), **size) for name in ("mbpa", "idbr", "ctr", "l2p")}
    recipes["idbr"] = replace(recipes["idbr"], rising=10)  # a task has fewer steps than the published warm-up
    comparators = Comparators(**recipes, neighbours=8, adaptation_steps=3, adapter_width=256)
    return Settings(probe, tune, max_length, cache_features=True, comparators=comparators)


def _tiny() -> Settings:
    """For an encoder of two narrow layers, which needs five times the usual rates of fine-tuning."""
    settings = _small(3, 32, 64)
    small = settings.comparators
    recipes = {name: getattr(small, name) for name in ("mbpa", "idbr", "ctr")}
    faster = {name: replace(recipe, lr=5 * recipe.lr) for name, recipe in recipes.items()}
    comparators = replace(small, **faster, adaptation_steps=5, adapted_texts=100)
    tune = {kind: replace(settings.tuning(kind), lr=lr) for kind, lr in {"bert": 1e-4, "roberta": 5e-5}.items()}
    return replace(settings, tune=tune, test_ahead=False, comparators=comparators)


PRESETS = {
    "smoke": Preset(MAIN, 2, 1, 12, 16, 4, _small(1, 8, 20)),
    "cpu": Preset(MAIN, 4, 2, 200, 100, 32, _small(3, 8, 32)),
    "tiny": Preset(tuple(METHODS), 4, 3, 400, None, 32, _tiny()),
    "reported": Preset(MAIN, 4, 3, 100, 150, 16, replace(_small(1, 8, 40), test_ahead=False), ("roberta-base",)),
    "paper": Preset(tuple(METHODS), None, 5, 1245, None, 200, Settings(), ("roberta-base",)),
}


def work(name: str, model_type: str, settings: Settings, tasks: int, train: int, test: int, length: float) -> float:
    """The forward tokens of one method in one order. `train` and `test` count the texts of all tasks."""
    method, own = METHODS[name], settings.comparators
    probing = 1 if settings.cache_features else settings.probe.epochs
    stages = {"probe": probing, "tune": 3 * settings.tuning(model_type).epochs}
    prompted = 1 + 40 / length  # L2P puts 40 vectors before each text
    passes = {
        "mbpa": 3 * own.mbpa.epochs + 1,
        "idbr": 8 * own.idbr.epochs + 2,
        "idbr_no_replay": 6 * own.idbr.epochs + 1,
        "ctr": 4 * own.ctr.epochs,
        "l2p": 2 * prompted * own.l2p.epochs + 1,
    }.get(name, sum(stages[stage] for stage in method.stages) * (2 if method.memory else 1))
    rounds = 1 if method.tasks != "in turn" else tasks if settings.test_ahead else (tasks + 1) / 2
    texts = passes * train + rounds * test * (prompted if name == "l2p" else 1)
    if name == "mbpa":
        adapted = min(test, tasks * (own.adapted_texts or test)) * (tasks + 1) / 2
        texts += adapted * 3 * own.adaptation_steps * min(own.neighbours, train)
    return texts * length
