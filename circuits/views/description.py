"""The page and the figure of one head, MLP or neuron, with what each number means."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from circuits.results import effects, plots, words
from circuits.results.explorer import rounded
from circuits.results.pages import Section

_EDGES, _TOKENS = 8, 6  # the bars in a panel of edges, and those of promoted and of suppressed tokens
_WIDTH = 120  # of the notes in a terminal
_PROMPT = 100  # the most characters of a prompt in a table
_NO_TABLE = pd.DataFrame()


class Panel(NamedTuple):
    title: str
    bars: pd.DataFrame
    unit: str
    orientation: int = 1
    rounding: float = 0


@dataclass(frozen=True)
class Page:
    """`tables`, `missing` and `orientation` are those of a `Description`, and `about` is its provenance."""

    title: str
    site: str
    tables: Mapping[str, pd.DataFrame]
    missing: Mapping[str, str]
    orientation: int
    about: Mapping[str, Any]

    def _effect_findings(self) -> list[str]:
        table = self.tables["effect"].set_index("name")
        total, low, high = table.loc["total"]
        found = [f"Patching {self.site} changes {self.about['metric']} by {_signed(total)} in total."]
        if verdict := effects.verdict(total, low, high, self.orientation, self.about):
            found.append(verdict)
        if "direct" in table.index:
            found.append(f"Its direct effect is {_signed(table.loc['direct', 'score'])}.")
        return found

    def findings(self) -> list[str]:
        """The main numbers, in sentences."""
        found = self._effect_findings()
        if len(attention := self.tables["attention"]):
            most = attention.loc[attention["score"].idxmax()]
            found.append(f"From {self._token}, {most['score']:.0%} of its attention goes to {_named(most['name'])}.")
        if len(writes := self.tables["writes"]):
            strongest = writes.loc[writes["score"].abs().idxmax()]
            if abs(strongest["score"]) <= effects.logit_rounding(self.about):
                return [*found, "What it adds to the logits of each pair's own tokens is within rounding."]
            found.append(f"Among each pair's own tokens, it {_writing(strongest)}.")
            if strongest["name"] != "answer" == writes["name"][0]:
                found.append(f"It adds {writes['score'][0]:+.3g} to the answer's logit.")
        return found

    def sections(self, rows: int = 10, figures: Sequence[go.Figure] = ()) -> list[Section]:
        """The page, with at most so many `rows` of tokens and of edges."""
        first = self._opening(figures)
        return [first, self._effect(), *self._attention(), *self._tokens(rows), *self._edges(rows), *self._pairs()]

    def panel(self) -> dict[str, Any]:
        """The findings, and the rows of the figure's panels, as plain data."""
        tables = []
        for title, table, unit, *_ in self._panels():
            rows = [[name, *rounded(values)] for name, *values in table[["name", "score", "low", "high"]].to_numpy()]
            if rows:
                tables.append({"title": f"{title.capitalize()}: {unit}", "rows": rows})
        return {"pairs": self.about["pairs"], "findings": self.findings(), "tables": tables}

    def _opening(self, figures: Sequence[go.Figure]) -> Section:
        intervals = "In the tables, a score is a mean over pairs, and low and high bound its 95% interval."
        return Section(self.title, _NO_TABLE, [*self.findings(), intervals], figures)

    @property
    def _writer(self) -> str:
        return self.site

    @property
    def _token(self) -> str:
        positions = self.about["settings"]["positions"]
        return "the last token" if positions in ("all", "last") else f"the last token of positions={positions!r}"

    @property
    def _sign(self) -> str:
        side = "above" if self.orientation > 0 else "below"
        return f"What contributes to {effects.behaviour(self.about)} scores {side} 0."

    def _effect(self) -> Section:
        positions = self.about["settings"]["positions"]
        where = "at every position" if positions == "all" else f"at positions={positions!r}"
        source = words.SOURCES[self.about["source"]]
        total = f"total is the change in {self.about['metric']} when {self.site} is set to {source}, {where}."
        direct = "direct is the change with all later heads and MLPs frozen, and indirect is total minus direct."
        if len(self.tables["effect"]) == 1 and "direct" not in self.missing:
            return Section("Its effect", self.tables["effect"], [total, self._sign])
        notes = [total, self.missing.get("direct", direct), self._sign]
        return Section("Its direct and total effect", self.tables["effect"], notes)

    def _attention(self) -> list[Section]:
        title, table = "What it attends to", self.tables["attention"]
        if "attention" in self.missing:
            return [Section(title, _NO_TABLE, [self.missing["attention"]])]
        notes = [
            f"The score is its attention from {self._token} of the clean prompt, summed over the named tokens.",
            *_changed(table),
            "own token is the one that attends. A token in a slot counts in none of the last three rows.",
        ]
        if (total := table["score"].sum()) < 0.99:
            notes.append(f"The rows add up to only {total:.2f}. A learned sink or a hook takes the remainder.")
        return [Section(title, table, notes)] if len(table) else []

    def _tokens(self, rows: int) -> list[Section]:
        title, settings = "Which tokens it promotes and suppresses", self.about["settings"]
        if "tokens" in self.missing:
            return [Section(title, _NO_TABLE, [self.missing["tokens"]])]
        meaning = [
            f"The score is what {self._writer} adds directly to a token's logit at {self._token} of the clean prompt, "
            "less its mean over the vocabulary. Above 0 it promotes the token."
        ]
        if settings["soft_cap"]:
            meaning.append(f"That is before the model's soft cap of {settings['soft_cap']:g} on its logits.")
        if settings.get("hooks"):
            meaning.append("Any later change that your hooks make to the stream is left out.")
        ends = "promotes", "suppresses"
        both = [_quoted(self.tables[end].head(rows)).rename(columns={"name": end}) for end in ends]
        caveat = "These are means over all pairs, so a token that is written for only one pair hardly shows."
        overall = Section(title, pd.concat(both, axis=1), [*meaning, caveat])
        if not len(writes := self.tables["writes"]):
            return [overall]
        columns = (
            "A row with several tokens has their mean, and an answer counts by its first token. rank is the median "
            "place of the row's best token, where 1 is the most promoted of the vocabulary. top is the share of pairs "
            "in which the row has the most promoted token, and bottom the share in which it has the most suppressed."
        )
        shown = writes.assign(rank=writes["rank"].map("{:,.0f}".format))
        shown[["top", "bottom"]] = writes[["top", "bottom"]].map("{:.0%}".format)
        return [
            Section("Which of each pair's own tokens it writes", shown, [*meaning, *_changed(writes), columns]),
            overall,
        ]

    def _edges(self, rows: int) -> list[Section]:
        if "edges" in self.missing:
            return [Section("What feeds it, and what it feeds", _NO_TABLE, [self.missing["edges"]])]
        settings, metric = self.about["settings"], self.about["metric"]
        meaning = f"The score is a first-order estimate of the change in {metric} when that edge alone is patched."
        if settings["halfway"]:
            meaning = (
                f"The score estimates that edge's share of the total effect. As {metric} has no gradient at the clean "
                f"run, the gradient is taken with {self.site} half patched."
            )
        sections = []
        for part, title in ("inputs", "What feeds it"), ("outputs", "What it feeds"):
            table = self.tables[part]
            notes = [f"The strongest {min(rows, len(table))} of {len(table):,} edges.", meaning, self._sign]
            if table["name"].head(rows).str.endswith(">").any():
                notes.append("<q>, <k> and <v> are a head's query, key and value inputs.")
            if settings["shared_keys"] and table["name"].head(rows).str.endswith(("<k>", "<v>")).any():
                notes.append("The number in a <k> or <v> name is that of a key-value head, which several heads share.")
            if settings["shared_keys"] and part == "inputs":
                notes.append(f"Only the part of an edge that passes through {self.site} is counted.")
            sections.append(Section(title, table.head(rows), notes))
        return sections

    def _pairs(self) -> list[Section]:
        table = self.tables["pairs"].copy()
        for name in table.columns.intersection(["clean", "corrupt", "answer", "attends", "promotes", "suppresses"]):
            table[name] = table[name].map(lambda text: repr(_shortened(text)))
        notes = ["These are all the pairs, in the order of their absolute total effect."]
        if len(table) < self.about["pairs"]:
            half = len(table) // 2
            notes = [f"The {half} pairs of largest absolute total effect come first, and then the {half} of smallest."]
        notes.append("pair is the index in the task.")
        if "attends" in table:
            notes.append("attends is the token that gets the most attention.")
        if "promotes" in table:
            notes.append("promotes and suppresses are the tokens whose logits it raises and lowers most in that pair.")
        sides = list(table.columns.intersection(["clean", "corrupt"]))
        prompts = [(row["pair"], side, row[side]) for _, row in table.iterrows() for side in sides]
        return [
            Section("Where it matters most and least", table.drop(columns=sides), notes),
            Section("The prompts of those pairs", pd.DataFrame(prompts, columns=["pair", "prompt", "text"])),
        ]

    def _panels(self) -> list[Panel]:
        metric, tables = self.about["metric"], self.tables
        tokens = _quoted(pd.concat([tables["promotes"].head(_TOKENS), tables["suppresses"].head(_TOKENS)[::-1]]))
        patched = f"change in {metric}", self.orientation, effects.rounding(self.about)
        written = "added to the logit", 1, effects.logit_rounding(self.about)
        estimated = f"estimated change in {metric}", self.orientation, effects.rounding(self.about, estimated=True)
        return [
            Panel("effect of patching it", tables["effect"], *patched),
            Panel("what it attends to", tables["attention"], "attention"),
            Panel("each pair's own tokens", tables["writes"], *written),
            Panel("tokens over all pairs", tokens, *written),
            Panel("what feeds it", tables["inputs"].head(_EDGES), *estimated),
            Panel("what it feeds", tables["outputs"].head(_EDGES), *estimated),
        ]

    def figure(self, title: str) -> go.Figure:
        """Blue helps the behaviour or promotes a token, and red does the opposite."""
        panels = [panel for panel in self._panels() if len(panel.bars)]
        figure, cells = plots.panels([name for name, *_ in panels], title, gap=0.15)
        for (_, table, unit, orientation, rounding), cell in zip(panels, cells, strict=True):
            figure.add_trace(plots.bars(table, "", unit, orientation, rounding).data[0], **cell)
            figure.update_xaxes(title_text=plots.label(unit), **cell)
        figure.update_yaxes(type="category", autorange="reversed", dtick=1, tickfont_size=12)
        legend = "Blue helps the behaviour or promotes a token,<br>and red does the opposite. Grey is rounding."
        figure.add_annotation(text=legend, x=0.5, y=0, xref="paper", yref="paper", yshift=-95, showarrow=False)
        return figure.update_layout(showlegend=False, margin_b=105, height=figure.layout.height + 55)


def as_text(sections: Sequence[Section]) -> str:
    """The page for a terminal."""
    wrapped = (replace(section, notes=textwrap.wrap(" ".join(section.notes), _WIDTH)) for section in sections)
    return "\n\n".join(section.text() for section in wrapped)


def _quoted(table: pd.DataFrame) -> pd.DataFrame:
    """Quotes show a token's spaces and line breaks."""
    return table.assign(name=list(map(repr, table["name"])))


def _shortened(text: str) -> str:
    return text if len(text) <= _PROMPT else f"{text[: _PROMPT // 3]} ... {text[-2 * _PROMPT // 3 :]}"


def _signed(value: float) -> str:
    return f"{value:+.3g}" if value else "0"


def _named(name: str) -> str:
    return f"its {name}" if name == "own token" else name if name == "other tokens" else f"the {name}"


def _writing(row: pd.Series) -> str:
    verb, end, share = ("promotes", "top", row["top"]) if row["score"] > 0 else ("suppresses", "bottom", row["bottom"])
    found = f"{verb} {_named(row['name'])} most, by {abs(row['score']):.3g} logits"
    return f"{found}, and that is its {end} token in {share:.0%} of the pairs" if share else found


def _changed(table: pd.DataFrame) -> list[str]:
    note = "The task has no slots, so changed tokens are those in which the clean prompt differs from the corrupt one."
    return [note] if (table["name"] == "changed tokens").any() else []
