"""Attribution graphs by brute force on the Hugging Face model: no gradient is taken, and no code of ours is used.

The model is run again with its patterns, divisors, slopes and MLP outputs held at their first values. Adding a
source's vector once more then moves every target by the edge between them.
"""

import copy
from functools import partial

import torch
import transformers
import yaml
from safetensors.torch import save_file

_LAYOUTS = {  # the blocks, the norm before an MLP, the MLP's activation and its last projection
    "gpt2": ("transformer.h", "ln_2", "act", "c_proj"),
    "gpt_neox": ("gpt_neox.layers", "post_attention_layernorm", "act", "dense_4h_to_h"),
    "llama": ("model.layers", "post_attention_layernorm", "act_fn", "down_proj"),
    "gemma2": ("model.layers", "pre_feedforward_layernorm", "act_fn", "down_proj"),
}


def _attend(module, q, k, v, mask, scaling=None, softcap=None, sliding_window=None, **options):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if "pattern" not in vars(module):
        scores = q @ k.mT * (scaling or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        seen = torch.ones_like(scores).tril().triu(1 - (sliding_window or 10**6)) > 0
        module.pattern = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    z = module.pattern @ v
    if "blind" in vars(module):  # in the second run, other tokens see this head's value at one position as in the third
        head, position = module.blind
        lost = v[1, head, position] - v[2, head, position]
        z[1, head, position + 1 :] -= module.pattern[0, head, position + 1 :, position, None] * lost
    return z.transpose(1, 2), None


transformers.AttentionInterface.register("held_patterns", _attend)


class Coder:
    """Random transcoders for all layers. `decoders[l][j]` writes from layer l to layer l + j."""

    def __init__(self, reads="mlp_input", cross=False, skip=False, k=None, own_output=False, sizes=(3, 16, 32)):
        layers, count, width = sizes
        random = partial(torch.randn, generator=torch.Generator().manual_seed(1))
        self.reads, self.k, self.own_output, self.cross = reads, k, own_output, cross
        self.encoders, self.biases = random(layers, count, width) / width**0.5, random(layers, count) / 4
        self.thresholds = None if k else random(layers, count).abs() / 2 + 0.3
        self.decoders = [random(layers - layer if cross else 1, count, width) / 4 for layer in range(layers)]
        self.offsets, self.skips = random(layers, width) / 4, random(layers, width, width) / 16 if skip else None

    def active(self, layer, before):
        if self.k is None:
            return before > self.thresholds[layer]
        return before >= before.topk(self.k).values[..., -1:]

    def save(self, folder):
        """In circuit-tracer's formats."""
        for layer, decoder in enumerate(self.decoders):
            weights = {"W_enc": self.encoders[layer], "b_enc": self.biases[layer], "b_dec": self.offsets[layer]}
            if self.thresholds is not None:
                weights["threshold" if self.cross else "activation_function.threshold"] = self.thresholds[layer]
            weights = {name: x.clone() for name, x in weights.items()}
            if self.cross:
                save_file({f"{name}_{layer}": x for name, x in weights.items()}, folder / f"W_enc_{layer}.safetensors")
                save_file(
                    {f"W_dec_{layer}": decoder.transpose(0, 1).contiguous()}, folder / f"W_dec_{layer}.safetensors"
                )
            else:
                weights |= {} if self.skips is None else {"W_skip": self.skips[layer].clone()}
                save_file(weights | {"W_dec": decoder[0]}, folder / f"layer_{layer}.safetensors")
        hooks = {"mlp_input": "mlp.hook_in", "normalised": "ln2.hook_normalized", "stream": "hook_resid_mid"}
        config = {
            "model_kind": "cross_layer_transcoder" if self.cross else "transcoder_set",
            "feature_input_hook": hooks[self.reads],
            "feature_output_hook": "mlp.hook_out" if self.own_output else "hook_mlp_out",
        }
        (folder / "config.yaml").write_text(
            yaml.safe_dump(config | ({"activation": "topk", "k": self.k} if self.k else {}))
        )
        return folder


class GraphOracle:
    """Over neurons, or over the features of a `Coder`. Units are `(layer, position, index)`."""

    def __init__(self, folder, tokens, coder=None):
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(folder, attn_implementation="held_patterns").eval().requires_grad_(False)
        self.real = copy.deepcopy(self.model)
        self.layout, self.tokens, self.coder = _LAYOUTS[self.model.config.model_type], torch.tensor([tokens]), coder
        self.blocks = self.model.get_submodule(self.layout[0])
        self.held, self.seen, self.added = {}, {}, {}
        for module in self.model.modules():
            if "Norm" in type(module).__name__:
                module.register_forward_hook(self._norm)
        self.model.get_input_embeddings().register_forward_hook(partial(self._written, -1))
        self.model.get_output_embeddings().register_forward_hook(lambda _, x, y: self.seen.update(logits=y[:, -1]))
        for layer, block in enumerate(self.blocks):
            getattr(block.mlp, self.layout[2]).register_forward_hook(partial(self._activation, layer))
            if hasattr(block.mlp, "up_proj"):
                block.mlp.up_proj.register_forward_hook(
                    lambda _, x, y, layer=layer: self.seen.update({("up", layer): y})
                )
            self._exit(block).register_forward_hook(partial(self._written, layer))
        self.first = self.run({})

    def _exit(self, block):
        after_norm = self.coder is not None and not self.coder.own_output
        return getattr(block, "post_feedforward_layernorm", block.mlp) if after_norm else block.mlp

    def _norm(self, module, inputs, output):
        x = inputs[0] - inputs[0].mean(-1, keepdim=True) * isinstance(module, torch.nn.LayerNorm)
        eps = getattr(module, "eps", None) or module.variance_epsilon
        normalised = x / self.held.setdefault(module, (x.square().mean(-1, keepdim=True) + eps).sqrt())
        result = normalised * (module.weight + ("Gemma" in type(module).__name__)) + getattr(module, "bias", 0)
        self.seen[module] = {"stream": inputs[0], "normalised": normalised, "mlp_input": result}
        return result

    def _activation(self, layer, module, inputs, output):
        self.seen["activated", layer] = inputs[0] * self.held.setdefault(module, output / inputs[0])

    def _read(self, layer):
        return self.seen[getattr(self.blocks[layer], self.layout[1])][self.coder.reads]

    def _skip(self, layer):
        if layer < 0 or self.coder is None or self.coder.skips is None:
            return 0
        return self._read(layer) @ self.coder.skips[layer].T

    def _written(self, layer, module, inputs, output):
        held = self.held.setdefault(("written", layer), output - self._skip(layer))
        return (held + self._skip(layer) + self.added.get(layer, 0)).expand_as(output).clone()

    def _units(self, layer):
        if self.coder is not None:
            return self._read(layer) @ self.coder.encoders[layer].T + self.coder.biases[layer]
        gate, up = self.seen["activated", layer], self.seen.get(("up", layer))
        if up is None:
            return gate
        first_gate, first_up = self.held.setdefault(("factors", layer), (gate, up))
        return (gate * first_up + first_gate * up) / 2

    def run(self, added):
        """The units `[run, layer, pos, unit]` and the centred logits, if these vectors are added in each layer."""
        self.added = added
        self.model(self.tokens.expand(len(added.get(-1, [0])), -1), use_cache=False)
        logits = self.seen["logits"]
        return torch.stack(list(map(self._units, range(len(self.blocks)))), 1), logits - logits.mean(1, keepdim=True)

    def activations(self):
        units = self.first[0][0]
        if self.coder is None:
            return units
        return units * torch.stack([self.coder.active(layer, each) for layer, each in enumerate(units)])

    def _decoders(self, layer):
        if self.coder is not None:
            return self.coder.decoders[layer]
        down = getattr(self.blocks[layer].mlp, self.layout[3])
        return (down.weight.T if isinstance(down, torch.nn.Linear) else down.weight)[None]

    def _bias(self, layer):
        if self.coder is not None:
            return self.coder.offsets[layer]
        bias = getattr(self.blocks[layer].mlp, self.layout[3]).bias
        return 0 if bias is None else bias

    def vectors(self, names):
        """What each of a graph's sources writes, as `[source, 1 + layer, pos, d_model]`. Errors hold all the rest."""
        written = torch.stack([self.held["written", layer][0] for layer in range(-1, len(self.blocks))])
        found, activations, errors = torch.zeros(len(names), *written.shape), self.activations(), []
        for row, name in zip(found, names, strict=True):
            place, position = name.split("@")[0], int(name.split("@")[1])
            if place == "input":
                row[0, position] = written[0, position]
                continue
            layer, unit = int(place.split(".")[0][1:]), place.split(".")[1]
            if unit == "error":
                errors.append((row, layer, position))
                continue
            rows = self._decoders(layer)[:, int(unit[1:])]
            row[1 + layer : 1 + layer + len(rows), position] = rows * activations[layer, position, int(unit[1:])]
        rest = written - found.sum(0)
        for row, layer, position in errors:
            row[1 + layer, position] = rest[1 + layer, position] - self._bias(layer)
        return found

    def values(self, graph, vectors):
        """The value of each of the graph's nodes in a run with each of these additions. Tokens and errors have 0."""
        units, logits = self.run({layer - 1: vectors[:, layer] for layer in range(vectors.shape[1])})
        found = torch.zeros(len(vectors), len(graph))
        for node, (name, *place) in enumerate(zip(graph.names, graph.layer, graph.position, graph.unit, strict=True)):
            if name.startswith("logit"):
                found[:, node] = logits[:, place[2]]
            elif not name.startswith("input") and "error" not in name:
                found[:, node] = units[:, *place]
        return found

    def edges(self, graph):
        """The matrix `[target, source]`, each node's value, and the value that it has with all sources removed."""
        vectors = self.vectors([name for name in graph.names if not name.startswith("logit")])
        values = self.values(graph, torch.cat([vectors, vectors[:1] * 0, -vectors.sum(0, keepdim=True)]))
        matrix = torch.zeros(len(graph), len(graph))
        matrix[:, : len(vectors)] = (values[:-2] - values[-2]).T
        return matrix, values[-2], values[-1]

    def through_head(self, graph, source, layer, head):
        """How much of each edge from `source` is lost if that head does not take it to other positions."""
        attention = next(module for module in self.blocks[layer].modules() if "pattern" in vars(module))
        vectors = self.vectors([name for name in graph.names if not name.startswith("logit")])[[graph.index(source)]]
        attention.blind = head, int(source.split("@")[1])
        whole, blinded, _ = self.values(graph, torch.cat([vectors, vectors, vectors * 0]))
        del attention.blind
        return whole - blinded

    def ablated(self, name, token):
        """The change in a centred logit of the real model when a unit is set to zero."""
        real = copy.deepcopy(self.real)  # its patterns are then those of its first run
        blocks = real.get_submodule(self.layout[0])
        if self.coder is None:
            layer, unit, position = map(int, name[1:].replace(".n", "@").split("@"))
            mask = torch.ones_like(self.activations()[layer])
            mask[position, unit] = 0
            down = getattr(blocks[layer].mlp, self.layout[3])
            down.register_forward_pre_hook(lambda _, x: x[0] * mask)
        else:
            for block, vector in zip(blocks, self.vectors([name])[0, 1:], strict=True):
                self._exit(block).register_forward_hook(lambda _, x, y, vector=vector: y - vector)
        logits = []
        real.get_output_embeddings().register_forward_hook(lambda _, x, y: logits.append(y[0, -1]))
        real(self.tokens)
        return float(logits[0][token] - logits[0].mean() - self.first[1][0, token])


def dense(graph):
    matrix = torch.zeros(len(graph), len(graph), dtype=graph.weight.dtype)
    return matrix.index_put_((graph.target_node, graph.source_node), graph.weight, accumulate=True)
