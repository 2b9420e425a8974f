"""The edges of a BERT by brute force: every reader sums its own stream from scratch, through the model's own norms."""

import torch


def rewired(hf, tokens, gate=lambda edge: 0, source=None, between=lambda edge: 0, steering=None):
    """The logits where they are read, and the output of each writer and each projection, under edge gates.

    `hf` is an `EncoderOracle`, and `source` has the outputs of another run. `gate(edge)` is a number or `[pos, 1]`,
    and `between(edge)` is `[query, key, 1]` for an attention edge. `steering` is added to the stream after block 0.
    """
    body, ids, count = hf.whole.base_model, torch.tensor([tokens]), hf.config.num_attention_heads
    outputs = {"input": body.embeddings(ids[..., 0], token_type_ids=ids[..., 1])[0]}
    steps = ["input"]  # the names of writers, and functions of the whole stream

    def carried(name, opened):
        return outputs[name] if source is None else outputs[name] + opened * (source[name] - outputs[name])

    def read(reader):
        stream = 0
        for step in steps:
            stream = step(stream) if callable(step) else stream + carried(step, gate(f"{step}->{reader}"))
        return stream

    for layer, block in enumerate(body.encoder.layer):
        own, out = block.attention.self, block.attention.output
        heads = [f"a{layer}.h{head}" for head in range(count)]
        for head, columns in zip(heads, torch.arange(hf.config.hidden_size).chunk(count), strict=True):
            for letter, project in zip("qkv", (own.query, own.key, own.value), strict=True):
                projected = project(read(f"{head}<{letter}>"))[:, columns]
                outputs[f"{head}<{letter}>"] = projected[:, None] if letter == "q" else projected[None]
            q, k, v = (carried(f"{head}<{letter}>", between(f"{head}<{letter}>->{head}")) for letter in "qkv")
            pattern = ((q * k).sum(-1, keepdim=True) / len(columns) ** 0.5).softmax(1)
            outputs[head] = (pattern * v).sum(1) @ out.dense.weight[:, columns].T
        steps += [*heads, out.dense.bias.add, out.LayerNorm]
        outputs[f"m{layer}"] = block.output.dense(block.intermediate(read(f"m{layer}")))
        steps += [f"m{layer}", block.output.LayerNorm, *([steering.add] if steering is not None and not layer else [])]

    final = read("logits")[None]
    with block.output.LayerNorm.register_forward_hook(lambda *_: final):
        logits = hf(ids).logits[0]
    return logits if hf.classifies else logits[hf.read(tokens)], outputs


def margin(hf, task, index, zero=False, **gates):
    """One pair's logit difference. Its prompts must be equally long. The source is the corrupt run, or else `zero`."""
    run, other = hf.tokens(task.clean[index]), hf.tokens(task.corrupt[index])
    source = {name: x * (not zero) for name, x in rewired(hf, other, steering=gates.get("steering"))[1].items()}
    logits, answers = rewired(hf, run, source=source, **gates)[0], (task.answers[index], task.wrong_answers[index])
    if hf.classifies:
        right, wrong = map(list(hf.config.id2label.values()).index, answers)
    else:
        right, wrong = (hf.tokenizer.encode(answer, add_special_tokens=False)[0] for answer in answers)
    return logits[right] - logits[wrong]


def margins(hf, task, gate=lambda edge: 0, **options):
    return torch.stack([margin(hf, task, index, gate=gate, **options) for index in range(len(task))])
