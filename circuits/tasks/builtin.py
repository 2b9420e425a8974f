"""The built-in tasks, drawn from the templates and word lists in `datasets/`.

The bundled words are single tokens in GPT-2, Pythia and SmolLM2 wherever a task needs that. For another
tokenizer, pass `model=` to keep only the words that fit it.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from circuits.data import bundled
from circuits.files import PathLike, errors_in, read_json, read_text
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import Tokenizer
from interventions.core.errors import check_choice, check_count
from interventions.model import Model, name_of

_IOI_CORRUPTIONS = {
    "names": " The corrupt prompt has three new names.",
    "subject": " The corrupt prompt repeats the other name, which reverses the answer.",
}
_INDUCTION_CORRUPTIONS = {
    "target": " The corrupt prompt has the wrong answer in that word's place.",
    "prefix": " The corrupt prompt has other words before that word, so that nothing is repeated.",
}


def professions(
    n: int | None = None,
    seed: int = 0,
    *,
    words: PathLike | Mapping[str, float] | None = None,
    templates: Sequence[str] | None = None,
    model: Model = None,
    bos: bool = True,
) -> Task:
    """Gender stereotype: "The nurse said that" gives " she", against "The man said that" (Vig et al. 2020).

    Every template meets every word, and `n` takes a random sample. `words` is a JSON file of
    `[word, definitional score, stereotype score]`; a positive sum is male, a negative one female, and a sum
    of zero is left out. It may also map words to their sums. With `model`, only one-token words are kept, so
    that pairs are of equal length. The slot is `subject`.
    """
    data = bundled("professions")
    words = words or {word: sign for sign, gender in ((1, "male"), (-1, "female")) for word in data[gender]}
    scored = {w: s for w, s in words.items() if s} if isinstance(words, Mapping) else _scored_words(Path(words))
    kept = _single_tokens(list(scored), model, 1)
    rows = [(template, word) for template in templates or data["templates"] for word in kept]
    task = Task.from_template(
        [template for template, _ in rows],
        [{"subject": word} for _, word in rows],
        [{"subject": "woman" if scored[word] > 0 else "man"} for _, word in rows],
        [" he" if scored[word] > 0 else " she" for _, word in rows],
        [" she" if scored[word] > 0 else " he" for _, word in rows],
        bos=bos,
        name="professions",
    )
    task.about = _about("professions")
    return task if n is None else task.sample(n, seed)


def ioi(n: int = 128, seed: int = 0, *, corruption: str = "names", model: Model = None, bos: bool = True) -> Task:
    """Indirect object identification: "When Mary and John ..., John gave a book to" gives " Mary".

    From Wang et al. 2022. The corruption `"names"` puts three new names in; `"subject"` replaces only the
    second mention of the subject, by the other name, which reverses the answer. Half of the prompts name
    the indirect object first. The slots are `io`, `s1`, `s2`, `place` and `object`.
    """
    check_choice("corruption", corruption, _IOI_CORRUPTIONS)
    data = bundled("ioi")
    names = _single_tokens(data["names"], model, 5)

    def draw(rng: random.Random, index: int) -> tuple[Any, ...]:
        io, subject, *others = rng.sample(names, 5)
        both = ("{io} and {s1}", "{s1} and {io}")[index % 2]
        setting = {"place": rng.choice(data["places"]), "object": rng.choice(data["objects"])}
        changed = dict(zip(("io", "s1", "s2"), others, strict=True)) if corruption == "names" else {"s2": io}
        clean = {"io": io, "s1": subject, "s2": subject, **setting}
        return rng.choice(data["templates"]).replace("{both}", both), clean, changed, f" {io}", f" {subject}"

    task = _drawn("ioi", draw, n, seed, bos)
    task.about = _about("ioi", _IOI_CORRUPTIONS[corruption])
    return task


def greater_than(n: int = 128, seed: int = 0, *, model: Model = None, bos: bool = True) -> Task:
    """ "The war lasted from the year 1732 to the year 17" gives "33" to "99" (Hanna et al. 2023).

    The corrupt prompt starts in the year 01. The paper's metric is `"prob_diff"`. Only years that the
    tokenizer splits after the century are used. The slots are `noun`, `century`, `year` and `century_2`.
    """
    data = bundled("greater_than")
    years = data["years"]
    if model is not None:
        tokens = Tokenizer(model).continuation

        def splits(year: int) -> bool:
            return tokens(f" {year}") == tokens(f" {year // 100}") + tokens(f"{year % 100:02}")

        years = [y for y in range(1100, 1800) if 1 < y % 100 < 99 and splits(y) and splits(y // 100 * 100 + 1)]
        if not years:
            raise ValueError(f"The tokenizer of {name_of(model)} splits no year after its century. Use another task.")

    def draw(rng: random.Random, index: int) -> tuple[Any, ...]:
        century, year = divmod(rng.choice(years), 100)
        clean = {"noun": rng.choice(data["nouns"]), "century": century, "year": f"{year:02}"}
        endings = [f"{ending:02}" for ending in range(100)]
        return rng.choice(data["templates"]), clean, {"year": "01"}, endings[year + 1 :], endings[: year + 1]

    return _drawn("greater_than", draw, n, seed, bos)


def agreement(n: int = 128, seed: int = 0, *, model: Model = None, bos: bool = True) -> Task:
    """Subject-verb agreement past another noun: "The keys near the door" gives " are" rather than " is".

    The corrupt prompt has the subject in the other number. The answers are sets of verbs. The slots are
    `subject`, `preposition` and `attractor`.
    """
    data = bundled("agreement")
    whole = set(_single_tokens([form for forms in data["nouns"] for form in forms], model, 4))
    nouns = [forms for forms in data["nouns"] if whole.issuperset(forms)]
    verbs = [[f" {forms[number]}" for forms in data["verbs"]] for number in (0, 1)]

    def draw(rng: random.Random, index: int) -> tuple[Any, ...]:
        (subject, attractor), number = rng.sample(nouns, 2), index % 2
        clean = {"subject": subject[number], "preposition": rng.choice(data["prepositions"])}
        clean["attractor"] = rng.choice(attractor)
        changed = {"subject": subject[1 - number]}
        return rng.choice(data["templates"]), clean, changed, verbs[number], verbs[1 - number]

    return _drawn("agreement", draw, n, seed, bos)


def induction(
    n: int = 128, seed: int = 0, *, length: int = 8, corruption: str = "target", model: Model = None, bos: bool = True
) -> Task:
    """Copying from context: `length` random words, then their beginning again, give the word that came next.

    The corruption `"target"` puts the wrong answer in the answer's place. It shows the heads that copy the word, but
    not those that find it, since the match is the same in both prompts. `"prefix"` replaces the words before the
    answer, so that nothing matches. That also shows the previous-token heads, which feed the induction heads' keys.
    The slots are `first` (the word before the answer), `target` (the answer) and `repeat` (the last word).
    Under `"prefix"`, the words before `first` are `start`.
    """
    check_choice("corruption", corruption, _INDUCTION_CORRUPTIONS)
    check_count("length", length)
    if length < 3:
        raise ValueError(f"length must be at least 3 words, not {length}.")
    at = length // 2
    words = _single_tokens(bundled("induction")["words"], model, length + 1 + at * (corruption == "prefix"))

    def draw(rng: random.Random, index: int) -> tuple[Any, ...]:
        foil, *run = rng.sample(words, length + 1)
        layout = ["", *run[: at - 1], "{first}", "{target}", *run[at + 1 :], *run[: at - 1], "{repeat}"]
        clean, changed = {"first": run[at - 1], "target": run[at], "repeat": run[at - 1]}, {"target": foil}
        if corruption == "prefix":
            *start, first = rng.sample([word for word in words if word != foil and word not in run], at)
            changed = {"first": first}
            if start:
                layout[1:at] = ["{start}"]
                clean["start"], changed["start"] = " ".join(run[: at - 1]), " ".join(start)
        return " ".join(layout), clean, changed, f" {run[at]}", f" {foil}"

    task = _drawn("induction", draw, n, seed, bos)
    task.about = _about("induction", _INDUCTION_CORRUPTIONS[corruption])
    if "start" in task.slot_names:
        task.about["slots"]["start"] = "the words before that"
    return task


BUILT_IN: dict[str, Callable[..., Task]] = {
    task.__name__: task for task in (professions, ioi, greater_than, agreement, induction)
}


def _drawn(name: str, draw: Callable[[random.Random, int], tuple[Any, ...]], n: int, seed: int, bos: bool) -> Task:
    """`n` pairs from `draw`. No clean prompt repeats, so that the parts of a split share none."""
    check_count("n", n)
    rng, repeats = random.Random(int(seed)), 0
    rows: dict[str, tuple[Any, ...]] = {}
    while len(rows) < n:
        row = draw(rng, len(rows))
        prompt = row[0].format(**row[1])
        repeats = repeats + 1 if prompt in rows else 0
        if repeats > 1000:
            raise ValueError(f"{name} has only about {len(rows):,} different prompts. Choose a smaller n than {n:,}.")
        rows.setdefault(prompt, row)
    task = Task.from_template(*zip(*rows.values(), strict=True), bos=bos, name=name)
    task.about = _about(name)
    return task


def _about(name: str, ending: str = "") -> dict[str, Any]:
    about = bundled(name)["description"]
    return {**about, "sentence": about["sentence"] + ending, "slots": dict(about["slots"])}


def _single_tokens(words: list[str], model: Model, least: int) -> list[str]:
    if model is not None:
        tokenizer = Tokenizer(model)
        words = [word for word in words if len(tokenizer.continuation(f" {word}")) == 1]
    if len(words) < least:
        raise ValueError(
            f"The task needs {least} words but has {len(words)} that fit. Leave out model= to keep words of "
            "several tokens, or build your own Task."
        )
    return words


def _scored_words(path: Path) -> dict[str, float]:
    with errors_in(path):
        entries = read_json(read_text(path.expanduser()))
        if not isinstance(entries, list):
            raise ValueError("expected a JSON list of [word, definitional score, stereotype score].")
        scores = {}
        for index, entry in enumerate(entries):
            match entry:
                case [str(word), int(a) | float(a), int(b) | float(b)] if word.strip() and math.isfinite(a + b):
                    scores[word] = a + b
                case _:
                    raise ValueError(f'entry {index} is {entry!r}, but should be like ["nurse", -0.1, -0.9].')
        if not any(scores.values()):
            raise ValueError("no word has scores with a sum other than 0. Give some that do.")
    return {word: score for word, score in scores.items() if score}
