"""Brute force for attention patterns, on a Hugging Face model with eager attention.

Eager attention passes its probabilities through dropout just before it uses them, so that is where they are changed.
"""

import re

import torch
from torch.overrides import TorchFunctionMode

from tests.support.encoder_oracle import EncoderOracle
from tests.support.families import FamilyOracle
from tests.support.oracle import Oracle, aligned


class _Patterns(TorchFunctionMode):
    """`edits[layer, head]` maps a `[query, key]` pattern to a new one, or to None. `layers` are those that attend."""

    def __init__(self, edits, length, layers):
        super().__init__()
        self.edits, self.length, self.layers = edits, length, iter(layers)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        x = function(*args, **kwargs or {})
        if function is not torch.nn.functional.dropout or x.shape[-2:] != (self.length, self.length):
            return x
        layer, heads = next(self.layers), x.reshape(-1, self.length, self.length).clone()
        for (at, head), edit in self.edits.items():
            if at == layer and (new := edit(heads[head].clone())) is not None:
                heads[head] = new
        return heads.view_as(x)


def carried(pattern, run, source, seen):
    """The documented rule for a source's pattern. `seen[query, key]` says which keys the run's queries can see."""
    moved = pattern.new_zeros(len(run), len(run))
    for query, row in enumerate(aligned(run, source)):
        for old, key in enumerate(aligned(source, run)):
            moved[query, key if seen[query, key] else query] += pattern[row, old]
    return moved


class WithPatterns:
    """Adds sites such as `a1.h2<pattern>` to an oracle."""

    layers = range(99)

    def logits(self, tokens, edits=None):
        patterns, others = {}, {}
        for site, edit in (edits or {}).items():
            if match := re.fullmatch(r"a(\d+)\.h(\d+)<pattern>", site):
                patterns[int(match[1]), int(match[2])] = edit
            else:
                others[site] = edit
        with _Patterns(patterns, len(tokens), self.layers):
            return super().logits(tokens, others)

    def _replacements(self, run, source, sites):
        patterns = [site for site in sites if "<" in site]
        found = super()._replacements(run, source, [site for site in sites if site not in patterns])
        ours, theirs = self.activations(run, patterns), self.activations(source, patterns)
        return found | {site: carried(theirs[site], run, source, ours[site] > 0) for site in patterns}

    def position_mean(self, run, prompts, site):
        """Queries and keys count from the start, except that all last tokens count as one."""
        patterns = [self.activations(prompt, [site])[site] for prompt in prompts]
        seen, last = self.activations(run, [site])[site] > 0, len(run) - 1
        mean = patterns[0].new_zeros(seen.shape)
        for query in range(len(run)):
            rows = [p[-1] if query == last else p[query] for p in patterns if query == last or query < len(p) - 1]
            for row in rows:
                for old, attention in enumerate(row):
                    key = last if old == len(row) - 1 else min(old, last)
                    mean[query, key if seen[query, key] else query] += attention / len(rows)
        return mean


class PatternOracle(WithPatterns, Oracle):
    def __init__(self, name):
        super().__init__(name)
        self.model.set_attn_implementation("eager")


class FamilyPatternOracle(WithPatterns, FamilyOracle):
    pass


class EncoderPatternOracle(WithPatterns, EncoderOracle):
    def __init__(self, name):
        super().__init__(name)
        self.whole.set_attn_implementation("eager")
