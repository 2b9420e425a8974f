"""The page and the figure of one feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from circuits.results.explorer import rounded
from circuits.results.generation import visible
from circuits.results.pages import Section
from circuits.views.description import Page, Panel

_ROW = '<tr><{0}>{1}</{0}><{0} style="text-align: left">{2}</{0}></tr>'


@dataclass(frozen=True)
class FeaturePage(Page):
    """The further fields are those of a `FeatureDescription`."""

    contexts: Sequence[Mapping[str, Any]]
    density: float
    label: str
    link: str

    @property
    def _writer(self) -> str:
        return f"one unit of {self.site}"

    def findings(self) -> list[str]:
        texts = "the task's clean prompts" if self.about["settings"]["own_texts"] else "the given texts"
        found = [f"Your label for it is {self.label!r}."] * bool(self.label) + self._effect_findings()
        found.append(f"It is active on {self.density:.2%} of the tokens of {texts}.")
        if len(promoted := self.tables["promotes"]):
            found.append(f"It promotes {', '.join(map(repr, promoted['name'][:3]))} most.")
        return found + [f"Its page on Neuronpedia is {self.link}"] * bool(self.link)

    def sections(self, rows: int = 10, figures: Sequence[go.Figure] = ()) -> list[Section]:
        first = self._opening(figures)
        if self.link:
            first = replace(
                first, html=f'<p><a href="{escape(self.link)}" rel="noreferrer">Open on Neuronpedia</a></p>'
            )
        meaning = "The score is its largest activation among those tokens of the clean prompt."
        activation = Section("Where it is active on the task", self.tables["activation"], [meaning])
        return [first, self._contexts(rows), activation, self._effect(), *self._tokens(rows), *self._pairs()]

    def panel(self) -> dict[str, Any]:
        found = super().panel()
        if rows := [[marked(each), *rounded([max(each["activations"])]), None, None] for each in self.contexts[:5]]:
            found["tables"].insert(0, {"title": "Its strongest contexts: activation", "rows": rows})
        return found

    def _contexts(self, rows: int) -> Section:
        title, shown = "Its strongest contexts", self.contexts[:rows]
        if not shown:
            return Section(title, pd.DataFrame(), ["It is active on none of these texts. Give others with texts=."])
        notes = ["Each row is the strongest token of one text, which is marked, with the tokens around it."]
        largest = max(shown[0]["activations"])
        lines = [_ROW.format("th", "activation", "context, darker where the feature is more active")]
        lines += [_ROW.format("td", f"{max(each['activations']):.3g}", _shaded(each, largest)) for each in shown]
        html = f'<div class="table"><table>{"".join(lines)}</table></div>'
        return Section(title, self.tables["contexts"].head(rows), notes, html=html)

    def _panels(self) -> list[Panel]:
        _effect, *others = super()._panels()  # a single bar would say nothing
        return [Panel("where it is active", self.tables["activation"], "activation"), *others]


def marked(context: Mapping[str, Any]) -> str:
    """A context as plain text, with its strongest token in double brackets."""
    words = list(map(visible, context["tokens"]))
    words[context["peak"]] = f"[[{words[context['peak']]}]]"
    return "".join(words)


def _shaded(context: Mapping[str, Any], largest: float) -> str:
    parts = []
    for place, (word, value) in enumerate(zip(context["tokens"], context["activations"], strict=True)):
        style = f"white-space: pre-wrap; background: rgba(230, 159, 0, {0.75 * max(0, value) / largest:.2f})"
        style += "; font-weight: bold" * (place == context["peak"])
        parts.append(f'<span style="{style}" title="{value:.3g}">{escape(visible(word))}</span>')
    return "".join(parts)
