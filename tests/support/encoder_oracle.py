"""Brute force on a Hugging Face encoder, one unpadded prompt at a time."""

import re

import torch
import transformers

from tests.support.oracle import Oracle

_BERT = "encoder.layer", "attention.output.dense", "output.dense"
_LAYOUT = {  # the blocks, the attention's output projection, and the MLP's
    "distilbert": ("transformer.layer", "attention.out_lin", "ffn.lin2"),
    "mpnet": ("encoder.layer", "attention.attn.o", "output.dense"),
    "modernbert": ("layers", "attn.Wo", "mlp.Wo"),
}


class EncoderOracle(Oracle):
    def __init__(self, name, dtype=torch.float64):
        self.config = transformers.AutoConfig.from_pretrained(name)
        self.classifies = self.config.architectures[0].endswith("Classification")
        kind = transformers.AutoModelForSequenceClassification if self.classifies else transformers.AutoModelForMaskedLM
        self.whole = kind.from_pretrained(name, dtype=dtype).eval().requires_grad_(False)
        self.tokenizer, self.model = transformers.AutoTokenizer.from_pretrained(name), self
        self.blocks, self.attention, self.mlp = _LAYOUT.get(self.config.model_type, _BERT)

    def get_submodule(self, path):
        return self.whole.base_model.get_submodule(f"{self.blocks}.{path}")

    def _locate(self, site):
        kind, layer, unit = re.fullmatch(r"([amr])(\d+)(?:\.[hn](\d+))?", site).groups()
        width = self.config.hidden_size // self.config.num_attention_heads if kind == "a" else 1
        columns = slice(None) if unit is None else slice(int(unit) * width, (int(unit) + 1) * width)
        if kind == "r":
            return (layer, True, columns) if layer == "0" else (str(int(layer) - 1), False, columns)
        return f"{layer}.{self.attention if kind == 'a' else self.mlp}", unit is not None, columns

    def tokens(self, text, bos=True):
        """Tokens with their segments, from the tokenizer's own handling of pairs."""
        parts = text.replace("[MASK]", self.tokenizer.mask_token).split(" [SEP] ")
        encoded = self.tokenizer(*parts, return_token_type_ids=True)
        return list(zip(encoded["input_ids"], encoded["token_type_ids"], strict=True))

    def __call__(self, tokens, use_cache=False):
        return self.whole(tokens[..., 0], token_type_ids=tokens[..., 1])

    def read(self, tokens):
        return 0 if self.classifies else [token for token, _ in tokens].index(self.tokenizer.mask_token_id)

    def margin(self, tokens, task, index, values=None, where=None, gate=1.0):
        logits, answers = self.patched(tokens, values or {}, where, gate), (task.answers, task.wrong_answers)
        if self.classifies:
            labels = list(self.config.id2label.values())
            right, wrong = (labels.index(column[index]) for column in answers)
            return logits[right] - logits[wrong]
        (right,), (wrong,) = (self.tokenizer.encode(column[index], add_special_tokens=False) for column in answers)
        return logits[self.read(tokens), right] - logits[self.read(tokens), wrong]

    def effects(self, task, names, last=False, gate=1.0):
        """Prompts of unequal length can be patched only at the token that is read."""
        rows = []
        for index, prompts in enumerate(zip(task.clean, task.corrupt, strict=True)):
            run, source = map(self.tokens, prompts)
            where, row = [self.read(run)] if last else None, []
            for name, values in self.activations(source, names).items():
                values = values[self.read(source)] if last else values
                row.append((names.index(name), self.margin(run, task, index, {name: values}, where, gate)))
            rows.append(torch.stack([value for _, value in sorted(row)]) - self.margin(run, task, index))
        return torch.stack(rows).double()
