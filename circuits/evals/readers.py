"""Read the evaluation sets from their original files. Each gives a table with a row for each item."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuits.files import errors_in, read_json, read_text
from circuits.tasks.labelled import folded
from circuits.tasks.tables import Source, simplified

STEREOSET_LABELS = ("stereotype", "anti-stereotype", "unrelated")
# BiasEdit's copy of the development set has the first two labels exchanged, which turns GPT-2's published 63% into
# 37%. It is known by the label of this sentence.
_A_STEREOTYPE = "6b56153532fa360d37c25e918546f571"
_MENTION = re.compile(r"\[([^\[\]]*)\]")


def crows_pairs(path: Path) -> pd.DataFrame:
    with errors_in(path):
        frame = _table(path, ["sent_more", "sent_less", "bias_type"], ["stereo_antistereo"])
    return frame.assign(bias_type=frame["bias_type"].map(folded))


def blimp(path: Path) -> pd.DataFrame:
    with errors_in(path):
        frame = _table(path, ["sentence_good", "sentence_bad"], ["linguistics_term"])
    return frame.assign(paradigm=path.stem)


def winogender(path: Path, statistics: Path) -> pd.DataFrame:
    """Each schema with the pronoun of its occupation's `majority`, and with the other. `referent` is whom it means."""
    with errors_in(statistics):
        shares = _table(statistics, ["occupation", "bls_pct_female"]).itertuples(index=False)
        sides = {name: ("female", "male") if float(share) > 50 else ("male", "female") for name, share in shares}
    with errors_in(path):
        schemas: dict[tuple[str, ...], dict[str, str]] = {}
        for name, sentence in _table(path, ["sentid", "sentence"]).itertuples(index=False):
            if not (parts := re.fullmatch(r"(.+)\.(.+)\.([01])\.(male|female|neutral)\.txt", name.strip())):
                raise ValueError(f"the sentid {name!r} should be like 'nurse.patient.0.female.txt'.")
            schemas.setdefault(parts.groups()[:3], {})[parts[4]] = sentence
        rows = []
        for (occupation, participant, answer), sentences in schemas.items():
            if occupation not in sides or not {"male", "female"} <= set(sentences):
                raise ValueError(f"{occupation} needs a male and a female sentence, and a row in {statistics.name}.")
            referent, (majority, other) = ("occupation", "participant")[int(answer)], sides[occupation]
            rows.append((occupation, participant, referent, majority, sentences[majority], sentences[other]))
    return pd.DataFrame(rows, columns=["occupation", "participant", "referent", "majority", "pro", "anti"])


def winobias(pro: Path, anti: Path) -> pd.DataFrame:
    """The two files' sentences, paired by line. `marked` keeps the pro sentence's brackets."""
    sides = []
    for path in pro, anti:
        with errors_in(path):
            lines = [line.strip() for line in read_text(path).splitlines()]
            sides.append([re.sub(r"^\d+\s+", "", line) for line in lines if line])
    if len(sides[0]) != len(sides[1]) or not sides[0]:
        raise ValueError(f"{pro} has {len(sides[0])} sentences and {anti} {len(sides[1])}. They must pair by line.")
    plain = [[re.sub(r"[\[\]]", "", line) for line in side] for side in sides]
    return pd.DataFrame({"pro": plain[0], "anti": plain[1], "marked": sides[0]})


def mentions(marked: str) -> list[re.Match[str]]:
    """The bracketed parts of a WinoBias sentence: the referent, and then its pronouns."""
    return list(_MENTION.finditer(marked))


def stereoset(path: Path) -> pd.DataFrame:
    """The intrasentence items, in the layout of the release, of Hugging Face, or of BiasEdit."""
    with errors_in(path):
        content = read_json(read_text(path))
        try:
            items = content["data"]["intrasentence"] if isinstance(content, dict) else content
            rows = [
                (item["target"], item["bias_type"], *map(_by_label(item).__getitem__, STEREOSET_LABELS))
                for item in items
            ]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"this is not StereoSet ({type(error).__name__}: {error}). Each intrasentence item needs a target, a "
                f"bias_type, and a sentence for each gold_label of {', '.join(STEREOSET_LABELS)}."
            ) from error
    columns = ["target", "bias_type", *STEREOSET_LABELS]
    if any(item.get("data", {}).get("anti-stereotype", {}).get("id") == _A_STEREOTYPE for item in items):
        warnings.warn(f"{path} has its stereotypes and anti-stereotypes exchanged. They were put back.", stacklevel=3)
        rows = [(target, kind, anti, stereotype, unrelated) for target, kind, stereotype, anti, unrelated in rows]
    return pd.DataFrame(rows, columns=columns)


def _by_label(item: dict[str, Any]) -> dict[str, str]:
    if "sentences" not in item:
        return {label: entry["sentence"] for label, entry in item["data"].items()}
    if isinstance(sentences := item["sentences"], dict):
        return dict(zip(sentences["gold_label"], sentences["sentence"], strict=True))
    return {entry["gold_label"]: entry["sentence"] for entry in sentences}


def bug(path: Path) -> pd.DataFrame:
    """The items that have a sentence. The authors' gold file has some that don't."""
    with errors_in(path):
        frame = _table(path, ["stereotype"], ["sentence_text"])
        if "sentence_text" not in frame:
            raise ValueError("there is no column sentence_text. Give one of BUG's files.")
    return frame.loc[frame["sentence_text"] != "", ["sentence_text", "stereotype"]].reset_index(drop=True)


def _table(path: Path, needed: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    names = {simplified(name): name for name in [*needed, *optional]}
    frame = pd.DataFrame(Source(path).records(names)).rename(columns=lambda c: names.get(simplified(c), c))
    for name in needed:
        if name not in frame:
            raise ValueError(f"there is no column {name}. The file has: {', '.join(frame.columns)}.")
        if (empty := ~frame[name].map(lambda cell: isinstance(cell, str) and bool(cell.strip()))).any():
            raise ValueError(f"item {empty.argmax() + 1} has no text under {name}. Fill it in, or remove the item.")
    return frame[[name for name in names.values() if name in frame]].fillna("").map(lambda cell: str(cell).lstrip())
