"""circuit-tracer's side of the benchmark of attribution graphs. It runs in a virtualenv of its own.

Each line of standard input asks for one timed graph of GPT-2, and gets one line of JSON back.
"""

import json
import sys
import time
from functools import lru_cache
from pathlib import Path

import torch
import yaml
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
from safetensors.torch import save_file

OPTIONS = {"device": torch.device("cpu"), "dtype": torch.float32}


@lru_cache(1)
def model_with(folder):
    """All weights are in memory, which is its fastest setting."""
    config = yaml.safe_load(Path(folder, "config.yaml").read_text())
    options = {name: config[name] for name in ("feature_input_hook", "feature_output_hook")}
    options |= {"lazy_encoder": False, "lazy_decoder": False, "scan": "benchmark", **OPTIONS}
    if config["model_kind"] == "cross_layer_transcoder":
        transcoders = load_clt(folder, **options)
    else:
        transcoders = load_transcoder_set({i: f"{folder}/layer_{i}.safetensors" for i in range(12)}, **options)
    return ReplacementModel.from_pretrained_and_transcoders("gpt2", transcoders, **OPTIONS)


def graph(folder, tokens, batch_size, out):
    model = model_with(folder)
    start = time.perf_counter()
    found = attribute(torch.tensor(tokens), model, batch_size=batch_size)
    seconds = time.perf_counter() - start
    features = found.active_features[found.selected_features]
    save_file({"matrix": found.adjacency_matrix, "features": features.contiguous()}, out)
    return {"seconds": seconds}


for line in sys.stdin:
    print("reply", json.dumps(graph(**json.loads(line))), flush=True)
