"""Features by brute force on the Hugging Face model: encode all, change some, and decode with the error added."""

from contextlib import ExitStack

import numpy as np
import torch

import circuits
from tests.support.oracle import aligned

_MODULES = {  # the blocks, the attention's output projection, the norm before the MLP, and the final norm
    "gpt2": ("transformer.h", "attn.c_proj", "ln_2", "transformer.ln_f"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "post_attention_layernorm", "gpt_neox.final_layer_norm"),
    "llama": ("model.layers", "self_attn.o_proj", "post_attention_layernorm", "model.norm"),
}


def random_dictionary(site, width=32, count=10, seed=0, **options):
    """It keeps the weights that it was made from as `raw`, for the oracle."""
    rng = np.random.default_rng([seed, *site.encode()])
    sizes = {"encoder": (count, width), "decoder": (count, width), "bias": (count,), "offset": (width,)}
    sizes |= {"skip": (width, width)} if options.pop("skip", False) else {}
    raw = {name: torch.tensor(rng.normal(0, 0.2, size)) for name, size in sizes.items()}
    made = circuits.Dictionary(site, **raw, **{"allow_poor_fit": True, **options})
    made.raw = raw | options
    return made


def encoded(dictionary, x):
    raw = dictionary.raw
    found = (x @ raw["encoder"].T + raw["bias"]).relu()
    return found * (found >= found.topk(raw["k"]).values[:, -1:]) if "k" in raw else found


def decoded(dictionary, features, x):
    raw = dictionary.raw
    return features @ raw["decoder"] + raw["offset"] + (x @ raw["skip"].T if "skip" in raw else 0)


class FeatureOracle:
    def __init__(self, oracle, dictionaries):
        self.oracle, self.model, self.dictionaries = oracle, oracle.model, dictionaries

    def run(self, tokens, change):
        """The logits. `change(site, features, error, skipped)` gives each dictionary's new features and error."""
        blocks, projection, norm, final = _MODULES[self.model.config.model_type]
        inputs = {}

        def edit(dictionary, x):
            read = inputs[dictionary.site][0] if dictionary.reads else x[0]
            features = encoded(dictionary, read)
            skipped = decoded(dictionary, features * 0, read)
            features, error = change(dictionary.site, features, x[0] - decoded(dictionary, features, read), skipped)
            return (decoded(dictionary, features, read) + error)[None]

        def attach(dictionary):
            kind, layer = dictionary.site[0], int(dictionary.site[1:])
            path = {"r": "", "m": ".mlp", "a": f".{projection}", "z": f".{projection}"}[kind]
            is_final = layer == self.model.config.num_hidden_layers
            module = self.model.get_submodule(final if is_final else f"{blocks}.{layer}{path}")
            if kind == "m":
                before = self.model.get_submodule(f"{blocks}.{layer}.{norm}")
                yield before.register_forward_hook(lambda _, args, x: inputs.update({dictionary.site: x}))
            if kind in "rz":
                yield module.register_forward_pre_hook(lambda _, args: (edit(dictionary, args[0]), *args[1:]))
            else:
                yield module.register_forward_hook(lambda _, args, x: edit(dictionary, x))

        with ExitStack() as stack:
            for dictionary in self.dictionaries:
                for handle in attach(dictionary):
                    stack.enter_context(handle)
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0]

    def parts(self, tokens):
        """For each site, the features, and the error together with all else that they do not write."""
        found = {}

        def keep(site, features, error, skipped):
            found[site] = features, error + skipped
            return features, error

        self.run(tokens, keep)
        return found

    def sources(self, task, source):
        """For each pair, what `parts` become."""
        prompts = [self.oracle.tokens(text) for text in task.clean]
        if source == "corrupt":
            others = [self.oracle.tokens(text) for text in task.corrupt]
            return [
                {site: [x[aligned(run, other)] for x in both] for site, both in self.parts(other).items()}
                for run, other in zip(prompts, others, strict=True)
            ]
        every = list(map(self.parts, prompts))
        means = {site: [torch.cat([each[site][n] for each in every]).mean(0) for n in (0, 1)] for site in every[0]}
        return [means if source == "mean" else dict.fromkeys(means)] * len(task)

    def values(self, task, gate_sets, source="corrupt", last=False):
        """The logit difference, `[pair, set]`, when the features and errors named in each set have those gates."""
        rows = []
        for index, sources in enumerate(self.sources(task, source)):
            tokens = self.oracle.tokens(task.clean[index])
            where = torch.tensor([not last or pos == len(tokens) - 1 for pos in range(len(tokens))]).double()[:, None]

            def under(gates, sources=sources, where=where):
                def change(site, features, error, skipped):
                    theirs, rest = sources[site] or (0, skipped)
                    opened = torch.tensor(
                        [gates.get(f"{site}.f{n}", 0.0) for n in range(features.shape[1])], dtype=float
                    )
                    error = error + where * gates.get(f"{site}.error", 0) * (rest - skipped - error)
                    return features + where * opened * (theirs - features), error

                return change

            rows.append([self.oracle.logit_diff(self.run(tokens, under(gates)), task, index) for gates in gate_sets])
        return torch.tensor(rows)

    def effects(self, task, names, gate=1.0, **options):
        values = self.values(task, [{}, *({name: gate} for name in names)], **options)
        return (values[:, 1:] - values[:, :1]) / gate
