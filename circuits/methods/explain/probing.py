"""Linear probes: how well a text's label can be read from each site (Alain and Bengio 2016, arXiv 1610.01644).

A probe is scikit-learn's logistic regression on one vector for each text. Its accuracy is measured on held-out texts.

A probe can also learn what the model does not represent. So a second one is trained on a control task (Hewitt and Liang
2019, arXiv 1909.03368), in which each word has a fixed random label. Selectivity is the accuracy less the control's.
Where texts are not read at a word of their own, the control has the labels shuffled over the texts instead.

The cost is one pass over the texts, and two regressions for each site.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.results import Probes, statistics, words
from circuits.results.tables import with_ends
from circuits.runs import Options, Run, digest, fingerprints, takes_options
from circuits.runs.activations import Places, framing_ids, places_of, record
from circuits.runs.texts import batch_tokens, encoded_texts
from circuits.tasks import Labelled
from interventions.core.errors import check_choice
from interventions.core.rows import Tokens
from interventions.core.sites import Sites
from interventions.engines.base import Engine
from interventions.engines.choice import choose
from interventions.model import Model, shape_of
from interventions.tensors import memory
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen
from interventions.tensors.memory import batched

_CONTROLS = {
    "words": "In the control task, each word has a fixed random label, which a probe can learn by heart.",
    "shuffled": "In the control task the labels are shuffled over the texts, so it shows what chance gives.",
}


@takes_options(without=["metric", "source", "direction", "reference"], positions=None)
def probe(
    model: Model,
    labelled: Labelled,
    over: Sites = "residual",
    *,
    test: Labelled | float = 0.25,
    control: str | None = None,
    regularisation: float = 1.0,
    max_length: int | None = None,
    **options: Unpack[Options],
) -> Probes:
    """Train a linear classifier on each site, and give its held-out accuracy beside that of a control.

    Args:
        over: Any sites that hold a vector for each token, such as `"residual"`, `"heads"` or `["m3", "r6"]`.
        test: The held-out texts, or the share of `labelled` to hold out. No text may be on both sides.
        control: `"words"` or `"shuffled"`. By default it is `"words"` if a text is read at one token, and that is not
            the same in most texts, as a full stop would be.
        regularisation: The weight of the L2 penalty, which is 1 / C in scikit-learn. The activations are centred, and
            scaled by one number for the whole site.
        max_length: Longer texts are cut, with a warning.
        options: `positions` is `"last"`, a token index, or `"all"` for the mean. Those two leave out the BOS,
            `[CLS]` and `[SEP]`. By default a causal model is read at the last token, and an encoder at all.
    """
    run, shape = Run("probe", model, options), shape_of(model)
    places, (train, held_out) = places_of(shape, over), _parts(labelled, test, run.seed)
    if not (isinstance(regularisation, Real) and 0 < regularisation < np.inf):
        raise ValueError(f"regularisation must be a number above 0, not {regularisation!r}.")
    positions = options["positions"]
    if positions is None:
        positions = "last" if shape.causal else "all"
    sequences, *_ = encoded_texts(model, [*train.texts, *held_out.texts], max_length, True, True)
    fresh = _unseen(sequences[: len(train)], sequences[len(train) :])
    held_out, sequences = held_out[fresh], [*sequences[: len(train)], *(sequences[len(train) + i] for i in fresh)]
    read = _read(model, sequences, positions)
    labels = np.array([train.classes.index(label) for label in [*train.labels, *held_out.labels]])
    control, control_labels = _control(control, sequences, read, labels, run.seed)

    engine = choose(model, options["engine"], sequences, options["precision"])
    key = {"method": "probe", "over": list(places), "data": digest(sequences, labels.tolist(), len(train), run.seed)}
    settings: Any = {"positions": str(positions), "control": control, "regularisation": float(regularisation)}
    run.resume(key, fingerprint=lambda: fingerprints.of_texts(model, sequences), **settings)
    features = _features(run, engine, sequences, read, places)
    names, classes, widest = list(places), len(train.classes), max(each.shape[1] for each in features)

    def fitted(sites: Sequence[int]) -> Float[Tensor, "1 column"]:
        """Which held-out texts the probe and the control get right, and then the probe's directions."""
        x = features[sites[0]].numpy()
        right, directions = _fit(x, labels, len(train), regularisation)
        by_chance, _ = _fit(x, control_labels, len(train), regularisation)
        directions = np.pad(directions, [(0, 0), (0, widest - x.shape[1])])
        return torch.from_numpy(np.concatenate([right, by_chance, directions.flatten()]))[None]

    size = len(names), 2 * len(held_out) + classes * widest
    found = run.table("Fitting probes", size, lambda left: batched(left, 1), fitted, engine.budget)
    right, by_chance, directions = found.split([len(held_out), len(held_out), classes * widest], 1)
    frame = pd.DataFrame(_row(name, *hits, run.seed) for name, *hits in zip(names, right, by_chance, strict=True))
    majority = float(np.mean(labels[len(train) :] == np.bincount(labels[: len(train)]).argmax()))
    data = {"task": labelled.name, "task_hash": digest(train.digest, held_out.digest), "pairs": len(held_out)}
    about = run.provenance({"engine": engine.name, **data}, trained_on=len(train), majority=majority)
    return Probes(
        columns=Probes.columns_of(frame),
        classes=tuple(train.classes),
        widths=tuple(each.shape[1] for each in features),
        directions=directions.unflatten(1, (classes, widest)).contiguous(),
        **_said(frame, about),
        **about,
    )


def _parts(labelled: Labelled, test: Labelled | float, seed: int) -> tuple[Labelled, Labelled]:
    if not isinstance(labelled, Labelled):
        raise TypeError(f"Expected circuits.Labelled(texts, labels), not a {type(labelled).__name__}.")
    train = labelled
    if not isinstance(test, Labelled):
        if not (isinstance(test, Real) and 0 < test < 1):
            raise ValueError(f"test must be Labelled texts, or a share between 0 and 1, not {test!r:.80}.")
        test, train = labelled.split(float(test), seed=seed)
    elif shared := {*labelled.texts} & {*test.texts}:
        raise ValueError(
            f"{len(shared):,} test texts are training texts too, such as {min(map(str, shared))!r:.80}. Leave them "
            "out, or pass a share as test= to have the texts split."
        )
    classes = [label for label in train.classes if label in train.labels]
    if untrained := {*test.labels} - {*classes}:
        raise ValueError(f"No training text has the label {min(untrained)!r}, which a test text has. Add some.")
    if len(classes) < 2:
        raise ValueError(f"All the training texts have the label {classes[0]!r}. Give texts of at least two classes.")
    return train.only(classes, train.name), test


def _unseen(train: Sequence[Tokens], test: Sequence[Tokens]) -> list[int]:
    """The test texts that are new to the model. Others may differ only where it can't see, as in case or past a cut."""
    seen = set(train)
    fresh = [index for index, tokens in enumerate(test) if tokens not in seen]
    if not fresh:
        raise ValueError("Every test text has the tokens of a training text, so none is held out. Give other texts.")
    if copies := len(test) - len(fresh):
        warnings.warn(f"{copies:,} test texts have the tokens of a training text, and are left out.", stacklevel=2)
    return fresh


def _read(model: Model, sequences: Sequence[Tokens], positions: object) -> list[list[int]]:
    """The positions at which each text is read."""
    if isinstance(positions, Integral):
        shortest, index = min(map(len, sequences)), int(positions)
        if not -shortest <= index < shortest:
            raise ValueError(f"The shortest text has {shortest} tokens, so it has no position {index}. Use 'last'.")
        return [[index % len(tokens)] for tokens in sequences]
    check_choice("positions", positions, ("last", "all"))
    framing = framing_ids(model)
    own = [[pos for pos, token in enumerate(tokens) if token not in framing] or [0] for tokens in sequences]
    return own if positions == "all" else [each[-1:] for each in own]


def _control(
    control: str | None, sequences: Sequence[Tokens], read: list[list[int]], labels: Int[np.ndarray, " text"], seed: int
) -> tuple[str, Int[np.ndarray, " text"]]:
    """The kind of control, and its label for each text. They are drawn with the frequencies of the real ones."""
    rng, at_one_token = np.random.default_rng(seed), all(len(each) == 1 for each in read)
    types = [tokens[each[-1]] for tokens, each in zip(sequences, read, strict=True)]
    if control is None:
        control = "words" if at_one_token and 2 * max(Counter(types).values()) <= len(types) else "shuffled"
    check_choice("control", control, _CONTROLS)
    if control == "shuffled":
        return control, rng.permutation(labels)
    if not at_one_token:
        raise ValueError("control='words' labels the token that is read, but all are. Pass positions='last'.")
    distinct, which = np.unique(types, return_inverse=True)
    return control, labels[rng.permutation(len(labels))[: len(distinct)]][which]


def _features(
    run: Run, engine: Engine, sequences: Sequence[Tokens], read: list[list[int]], places: Places
) -> Sequence[Float[Tensor, "text width"]]:
    """For each site, the mean activation of each text at the positions that are read."""
    points, axes = {point for point, _ in places.values()}, engine.shape.axes
    widths = [axes(at)[1] * (axes(at)[0] if isinstance(units, slice) else 1) for at, units in places.values()]
    what = f"Keeping the activations of {len(sequences):,} texts"
    memory.require(4 * len(sequences) * sum(widths), torch.device("cpu"), what, "Probe fewer sites at a time.")

    def batches(left: Sequence[int]) -> Iterable[list[int]]:
        ordered, size = sorted(left, key=lambda text: (-len(sequences[text]), text)), run.options["batch_size"]
        most = batch_tokens(engine.device, backward=False) if size is None else np.inf
        return batched(ordered, size, length=lambda text: len(sequences[text]), max_tokens=most)

    def measure(texts: Sequence[int]) -> Float[Tensor, "text width"]:
        _, cache = record(engine, [sequences[text] for text in texts], points)
        row, pos = upload([(row, pos) for row, text in enumerate(texts) for pos in read[text]], engine.device).T
        at_points = {point: widen(cache.values[point][cache.index[row, pos]]) for point in points}
        values = torch.cat([at_points[point][:, units].flatten(1) for point, units in places.values()], 1)
        sums = values.new_zeros(len(texts), values.shape[1]).index_add_(0, row, values).cpu()
        if not sums.isfinite().all():
            raise FloatingPointError("Some activations are not finite. Load the model in float32, and check any hooks.")
        return sums / sums.new_tensor([len(read[text]) for text in texts])[:, None]

    return run.table("Reading the texts", (len(sequences), sum(widths)), batches, measure, engine.budget).split(
        widths, 1
    )


def _fit(
    x: Float[np.ndarray, "text width"], labels: Int[np.ndarray, " text"], trained: int, regularisation: float
) -> tuple[np.ndarray, Float[np.ndarray, "class width"]]:
    """Whether a probe of the first texts is right on each of the others, and its direction for each class.

    A direction is as long as the class's mean lies from the other texts' mean along it.
    """
    from sklearn.linear_model import LogisticRegression

    x = x - x[:trained].mean(0, dtype=np.float64)
    own, classes = labels[:trained], np.unique(labels[:trained])
    if len(classes) == 1 or not (scale := x[:trained].std()):  # all that can be learned is the commonest label
        return labels[trained:] == np.bincount(own).argmax(), np.zeros((len(classes), x.shape[1]))
    fitted = LogisticRegression(C=1 / regularisation, max_iter=2000).fit(x[:trained] / scale, own)
    weights = fitted.coef_ if len(classes) > 2 else np.concatenate([-fitted.coef_, fitted.coef_])
    units = weights / np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-30)
    gaps = np.stack([x[:trained][own == each].mean(0) - x[:trained][own != each].mean(0) for each in classes])
    return fitted.predict(x[trained:] / scale) == labels[trained:], units * (units * gaps).sum(1, keepdims=True)


def _row(name: str, right: Float[Tensor, " text"], by_chance: Float[Tensor, " text"], seed: int) -> dict[str, Any]:
    gains = (right - by_chance).double()
    return {
        "name": name,
        **with_ends("accuracy", statistics.share(right.double(), seed)),
        **with_ends("control", statistics.share(by_chance.double(), seed)),
        **with_ends("selectivity", [gains.mean(), *statistics.bootstrap(gains[:, None], seed)[:, 0]]),
    }


def _said(frame: pd.DataFrame, about: dict[str, Any]) -> dict[str, Any]:
    """The words and the figure of the result."""
    best, settings = frame.loc[frame["accuracy"].idxmax()], about["settings"]
    accuracy = words.with_interval(best["accuracy"], best["accuracy_low"], best["accuracy_high"], ".0%")
    subject = f" for {about['task']}" * (about["task"] != "task")
    said = {
        "title": f"Linear probes of {about['model']}{subject} ({about['pairs']:,} held-out texts)",
        "finding": f"{best['name']} gives the label best, with {accuracy}. Its control has {best['control']:.0%}.",
        "notes": [
            f"The probes were trained on {settings['trained_on']:,} texts, at positions={settings['positions']}. "
            f"Always giving the commonest label would score {settings['majority']:.0%}.",
            _CONTROLS[settings["control"]],
            "That a label can be read does not show that the model uses it. To test that, remove its direction.",
        ],
        "columns": {
            "name": words.meaning_of_names(frame["name"]),
            "accuracy": "The share of held-out texts whose label the probe gets right.",
            "control": "The same for a probe that is trained and tested on the control task.",
            "selectivity": "The accuracy less that of the control.",
        },
        "hidden": ["control_low", "control_high", "selectivity_low", "selectivity_high"],
    }
    drawn = {"x": "name", "y": ["accuracy", "control"], "axes": ["site", "held-out accuracy"]}
    return {"words": said, "drawn": drawn | {"caption": "The bars are 95% intervals over the held-out texts."}}
