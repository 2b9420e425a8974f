"""Brute force on the Hugging Face model, with plain PyTorch hooks and one unpadded prompt at a time.

It shares no code with the library, so agreement with it is independent evidence.
"""

import re
from contextlib import ExitStack

import torch
import transformers

_LAYOUT = {  # the blocks, the attention's output projection, the MLP's, and the final norm
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj", "transformer.ln_f"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h", "gpt_neox.final_layer_norm"),
    "llama": ("model.layers", "self_attn.o_proj", "mlp.down_proj", "model.norm"),
    "gemma2": ("model.layers", "self_attn.o_proj", "mlp.down_proj", "model.norm"),
}


def aligned(run, source):
    """The documented rule: the common prefix from the start, and the rest from the end."""
    prefix = 0
    while prefix < min(len(run), len(source)) - 1 and run[prefix] == source[prefix]:
        prefix += 1
    rest = list(range(prefix, len(source)))
    return list(range(prefix)) + (rest[:1] * len(run) + rest)[prefix - len(run) :]


class Oracle:
    def __init__(self, name, dtype=torch.float64):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval().requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.config = self.model.config
        for module in self.model.modules():
            if type(module).__name__ == "LlamaRMSNorm":  # it rounds to float32, which spoils finite differences
                module.forward = lambda x, m=module: torch.rms_norm(x, x.shape[-1:], m.weight, m.variance_epsilon)

    def tokens(self, text, bos=True):
        return [self.tokenizer.bos_token_id] * bos + self.tokenizer.encode(text, add_special_tokens=False)

    def _locate(self, site):
        """The module, whether the site is in its input, and the site's columns."""
        blocks, attention, mlp, norm = _LAYOUT[self.config.model_type]
        kind, layer, unit = re.fullmatch(r"([amr])(\d+)(?:\.[hn](\d+))?", site).groups()
        if kind == "a":
            width = self.config.hidden_size // self.config.num_attention_heads
            return f"{blocks}.{layer}.{attention}", True, slice(int(unit) * width, (int(unit) + 1) * width)
        if kind == "m":
            columns = slice(None) if unit is None else slice(int(unit), int(unit) + 1)
            return f"{blocks}.{layer}.{mlp}", unit is not None, columns
        return norm if int(layer) == self.config.num_hidden_layers else f"{blocks}.{layer}", True, slice(None)

    def logits(self, tokens, edits=None):
        """`[pos, vocab]`. Each edit maps a site's `[pos, width]` activation to a new one, or to None."""

        def attach(site, edit):
            path, is_input, columns = self._locate(site)

            def changed(x):
                if isinstance(x, tuple):
                    return changed(x[0]), *x[1:]
                new, x = edit(x.flatten(0, -2)[:, columns]), x.clone()
                if new is not None:
                    x.view(-1, x.shape[-1])[:, columns] = new
                return x

            module = self.model.get_submodule(path)
            if is_input:
                return module.register_forward_pre_hook(lambda _, args: (changed(args[0]), *args[1:]))
            return module.register_forward_hook(lambda _, args, output: changed(output))

        with ExitStack() as stack:
            for site, edit in (edits or {}).items():
                stack.enter_context(attach(site, edit))
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0]

    def activations(self, tokens, sites):
        found = {}
        self.logits(tokens, {site: lambda x, site=site: found.update({site: x}) for site in sites})
        return found

    def patched(self, tokens, values, where=None, gate=1.0):
        """The logits with each site moved towards its `values`, at the positions in `where` or at all."""
        weight = gate * torch.tensor([where is None or pos in where for pos in range(len(tokens))])[:, None].double()
        return self.logits(tokens, {s: lambda x, v=v: x + weight.to(x) * (v - x) for s, v in values.items()})

    def _replacements(self, run, source, sites):
        """The source's activations, aligned with the run's positions."""
        return {site: x[aligned(run, source)] for site, x in self.activations(source, sites).items()}

    def interchanged(self, run, source, sites, where=None, gate=1.0):
        return self.patched(run, self._replacements(run, source, sites), where, gate)

    def logit_diff(self, logits, task, index):
        (right,), (wrong,) = (self.tokens(column[index], False) for column in (task.answers, task.wrong_answers))
        return logits[-1, right] - logits[-1, wrong]

    def effects(self, task, names, last=False, denoise=False, gate=1.0):
        """The change in logit difference for each pair and name, `[pair, name]`."""
        rows, groups = [], [name.split("+") for name in names]
        for index, prompts in enumerate(zip(task.clean, task.corrupt, strict=True)):
            run, source = (self.tokens(text, task.bos) for text in (prompts[::-1] if denoise else prompts))
            where = [len(run) - 1] if last else None
            values = self._replacements(run, source, set().union(*groups))
            patched = [self.patched(run, {site: values[site] for site in sites}, where, gate) for sites in groups]
            before = self.logit_diff(self.logits(run), task, index)
            rows.append(torch.stack([self.logit_diff(logits, task, index) - before for logits in patched]))
        return torch.stack(rows).double()


def close(ours, theirs, tolerance=2e-5):
    ours, theirs = (torch.as_tensor(values, dtype=torch.float64) for values in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
