"""The resilience study's result, and the sections of its report."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import pandas as pd

from circuits.results import Classification, Degradation, Resilience, Section


def combined(curves: Degradation, by_model: Sequence[Classification], **settings: object) -> Resilience:
    def stacked(tables: Sequence[pd.DataFrame]) -> dict[str, list[Any]]:
        table = pd.concat(tables, keys=curves.models, names=["model"]).reset_index("model")
        return table.astype(object).where(table.notna(), None).to_dict("list")

    values = {field.name: getattr(curves, field.name) for field in fields(curves)}
    values["settings"] = {**curves.settings, **settings}
    measures, oracles = (stacked([getattr(found, name) for found in by_model]) for name in ("measures", "oracle"))
    return Resilience(classified=measures, oracles=oracles, **values)


def sections(result: Resilience, by_model: Sequence[Classification], texts: Sequence[str] | None) -> list[Section]:
    """With `texts`, the last lists them beside their scores."""
    how, _, limit = by_model[0].notes()
    written = f"Greedy continuations of {result.settings['prompt']!r}, under {result.masks[0]} masks."
    oracle = "Share and threshold are chosen on the test texts, so this is too high. So is the paper's 0.81 to 0.83."
    return [
        Section("What the damaged models write", result.samples(), [written]),
        Section(
            result.settings["classified"], result.classification(), [how, limit], [each.plot() for each in by_model]
        ),
        Section("Oracle", result.classification(oracle=True), [oracle]),
        *([Section(f"Each text, by {result.models[0]}", by_model[0].to_frame().assign(text=texts))] if texts else []),
    ]
