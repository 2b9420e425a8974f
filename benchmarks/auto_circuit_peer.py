"""auto-circuit's side of the edge benchmarks. It needs TransformerLens 2, so it runs in a virtualenv of its own.

Each line of standard input asks for one timed run, and gets one line of JSON back.
"""

import json
import sys
import time
from functools import partial

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune_algos import ACDC
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.utils.graph_utils import patchable_model
from transformer_lens import HookedTransformer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

name, device = sys.argv[1], torch.device(sys.argv[2])
if name != "gpt2":  # a folder with other weights for GPT-2. TransformerLens would fetch its configuration by name
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    own = {
        "hf_model": AutoModelForCausalLM.from_pretrained(name),
        "tokenizer": PreTrainedTokenizerFast(tokenizer_file=f"{name}/tokenizer.json", **special),
    }
    AutoConfig.from_pretrained = lambda *_, **__: own["hf_model"].config
    AutoTokenizer.from_pretrained = lambda *_, **__: own["tokenizer"]
    HookedTransformer.from_pretrained = partial(HookedTransformer.from_pretrained, **own)
inner = load_tl_model("gpt2", device)
model = patchable_model(inner, factorized=True, slice_output="last_seq", separate_qkv=True, device=device)


def now():
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def loader(task):
    """auto-circuit reads the last position, so the prompts are padded on the left, as its own loader does."""
    inner.tokenizer.padding_side = "left"
    clean, corrupt = (inner.to_tokens(task[side], padding_side="left") for side in ("clean", "corrupt"))
    answers, wrong = (
        [torch.tensor([inner.to_single_token(a)], device=device) for a in task[side]]
        for side in ("answers", "wrong_answers")
    )
    return PromptDataLoader(PromptDataset(clean, corrupt, answers, wrong), None, 0, batch_size=len(clean))


def eap(task):
    data, start = loader(task), now()
    scores = mask_gradient_prune_scores(model, data, None, "logit", "avg_diff", mask_val=0.0)
    seconds = now() - start
    return {
        "seconds": seconds,
        "largest": sorted(torch.cat([s.abs().flatten() for s in scores.values()]).tolist())[-3:],
    }


def acdc(task, offset, samples):
    """Its own loop, over evenly spaced edges of its own order. It tests every edge, whatever it has removed."""
    times, progress = [], ACDC.tqdm

    class Sampled:
        def __init__(self, edges):
            self.edges, self.set_description_str = list(edges), lambda *_, **__: None

        def __iter__(self):
            for index in range(samples):
                start = now()
                yield self.edges[int((index + offset) / samples * len(self.edges))]
                times.append(now() - start)

    ACDC.tqdm = lambda items: Sampled(items) if len(items) == len(model.edges) else progress(items)
    ACDC.acdc_prune_scores(model, loader(task), None, tao_exps=[-2], tao_bases=[1])
    ACDC.tqdm = progress
    return {"seconds": sum(times) / len(times) * len(model.edges)}


for line in sys.stdin:
    request = json.loads(line)
    print("reply", json.dumps({"eap": eap, "acdc": acdc}[request.pop("method")](**request)), flush=True)
