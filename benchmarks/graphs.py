"""Attribution graphs: their edges and speed against circuit-tracer, a short prompt over neurons, and a long one."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file

import circuits
from benchmarks.memory import in_fresh_process, peak_mib
from benchmarks.peers import peer
from benchmarks.timing import chosen, data, machine, spread, timed

PROMPT = "Fact: Michael Jordan plays the professional sport of"  # ten tokens with the BOS
PACKAGES = "circuit-tracer==0.5.0", "transformer-lens==2.18.0", "transformers==4.57.3", "pyarrow==21.0.0"
FEATURES, ACTIVE, BATCH_SIZE, ROUNDS = 1024, 30, 32, 3
KINDS = {"per-layer": "mlp.hook_in", "skip": "mlp.hook_in", "cross-layer": "hook_resid_mid"}

graph_of = partial(circuits.attribution_graph, progress=False)


def write_transcoders(model, tokens, kind, folder):
    """Random ones in circuit-tracer's formats, with about `ACTIVE` features on each token of the prompt.

    The last layer has none. circuit-tracer would give it nodes at every token, and we only at the last.
    """
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    _, cache = model.run_with_cache(torch.tensor([tokens]))
    for layer in range(12):
        x = cache[f"blocks.{layer}.{KINDS[kind]}"][0, 1:]
        encoder = random(FEATURES, 768) / x.norm(dim=1).mean()
        around = (x @ encoder.T).flatten().topk(ACTIVE * len(x) + 1).values[-2:]
        threshold = torch.full((FEATURES,), float(around.mean()) if layer < 11 else 1e9)
        weights = {"W_enc": encoder, "b_enc": torch.zeros(FEATURES), "b_dec": random(768) / 30}
        if kind == "cross-layer":
            weights = {f"{name}_{layer}": x for name, x in (weights | {"threshold": threshold}).items()}
            save_file(weights, folder / f"W_enc_{layer}.safetensors")
            save_file(
                {f"W_dec_{layer}": random(FEATURES, 12 - layer, 768) / 100}, folder / f"W_dec_{layer}.safetensors"
            )
        else:
            weights |= {"W_dec": random(FEATURES, 768) / 100, "activation_function.threshold": threshold}
            weights |= {"W_skip": random(768, 768) / 30} if kind == "skip" else {}
            save_file(weights, folder / f"layer_{layer}.safetensors")
    config = {"feature_input_hook": KINDS[kind], "feature_output_hook": "hook_mlp_out"}
    config["model_kind"] = "cross_layer_transcoder" if kind == "cross-layer" else "transcoder_set"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def largest_gap(graph, theirs):
    """Between two edges, as it is and as a share of the largest edge into their target. Missing edges count too."""
    positions = range(len(graph.tokens))
    names = [f"m{layer}.f{index}@{position}" for layer, position, index in theirs["features"].tolist()]
    names += [f"m{layer}.error@{position}" for layer in range(12) for position in positions]
    names += [*(f"input@{position}" for position in positions), *graph.names[-len(graph.targets) :]]
    places = {name: place for place, name in enumerate(names)}
    order = torch.tensor([places[name] for name in graph.names])
    ours = torch.zeros_like(theirs["matrix"]).index_put_(
        (order[graph.target_node], order[graph.source_node]), graph.weight
    )
    gaps = (ours - theirs["matrix"]).abs().amax(1)
    return float(gaps.max()), float((gaps / theirs["matrix"].abs().amax(1).clamp(min=1e-30)).max())


def against_circuit_tracer():
    warnings.simplefilter("ignore", circuits.ReconstructionWarning)  # the transcoders are random
    model = circuits.load("gpt2", device="cpu")
    tokens = circuits.tokenize(model, PROMPT).clean.ids[0].tolist()
    with peer("circuit-tracer", PACKAGES) as ask:
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as folder:
                write_transcoders(model, tokens, kind, Path(folder))
                whole = {"max_nodes": None, "max_inputs": None, "describe": False}
                ours = partial(graph_of, model, tokens, circuits.Transcoders.load(folder), **whole)
                out = f"{folder}/graph.safetensors"
                graph, times = ours(), []
                for _ in range(ROUNDS):
                    theirs = ask(folder=folder, tokens=tokens, batch_size=BATCH_SIZE, out=out)["seconds"]
                    times.append((timed(ours)[0], theirs))
                gap, share = largest_gap(graph, load_file(out))
            print(
                f"{kind}: {len(graph):,} nodes, {len(graph.weight):,} edges, ours {spread([a for a, _ in times])} s, "
                f"theirs {spread([b for _, b in times])} s, {spread([b / a for a, b in times])} times faster, "
                f"largest gap {gap:.1e}, or {share:.1e} of a row's largest edge",
                flush=True,
            )


def over_neurons():
    model = circuits.load("gpt2", device="cpu")
    for max_nodes in 2000, 2000, 300:  # the first call also probes the model
        seconds, graph = timed(graph_of, model, PROMPT, max_nodes=max_nodes)
        check = graph.check(model, progress=False)
        print(
            f"{len(graph.tokens)} tokens, {max_nodes} neurons: {seconds:.1f} s, replacement {graph.replacement:.2f}, "
            f"completeness {graph.completeness:.2f}; ablations: correlation {check.correlation:.2f}, same sign "
            f"{check.same_sign:.0%}, downstream {check.downstream.nanmedian():.2f}",
            flush=True,
        )


def long_prompt():
    model = circuits.load("EleutherAI/pythia-70m", device="cpu")
    tokens = model.tokenizer(data("wikitext/wiki.test.raw").read_text("utf-8")[:20_000])["input_ids"][:2000]
    seconds, (peak, graph) = timed(peak_mib, partial(graph_of, model, tokens, max_nodes=200), with_result=True)
    size = f"{len(graph.tokens):,} tokens, {len(graph):,} nodes, {len(graph.weight):,} edges"
    return f"{size}: {seconds:.0f} s, {peak:.0f} MiB"


def main():
    print(machine())
    parts = chosen(__doc__, "circuit-tracer", "neurons", "long")
    if "circuit-tracer" in parts:
        against_circuit_tracer()
    if "neurons" in parts:
        over_neurons()
    if "long" in parts:
        print(in_fresh_process(long_prompt))


if __name__ == "__main__":
    main()
