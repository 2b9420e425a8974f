"""Edge attribution on GPT-2 and on BERT with 32 IOI pairs, and screening on 128 Professions prompts.

TransformerLens's `attribution_patch` takes one pair at a time, so each round gives it a share of the pairs and
scales its time; over all rounds it does each pair once. auto-circuit does all the pairs in every round.
"""

from contextlib import nullcontext

import circuits
from benchmarks.memory import in_fresh_process, peak_mib
from benchmarks.peers import auto_circuit, plain_pass
from benchmarks.timing import chosen, data, machine, spread, timed

ROUNDS = 3


def eap(model, task):
    return circuits.attribute(model, task, "edges", engine="fused", progress=False)


def eap_memory():
    model = circuits.load("gpt2", device="cpu")
    return peak_mib(lambda: eap(model, circuits.tasks.ioi(32)))


def transformer_lens_eap(model, task):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    for clean, corrupt, right, wrong in task.to_frame().itertuples(index=False):
        ids = [model.to_single_token(answer) for answer in (right, wrong)]

        def metric(logits, ids=ids):
            return logits[0, -1, ids[0]] - logits[0, -1, ids[1]]

        attribution_patch(
            model, model.to_tokens(clean), model.to_tokens(corrupt), metric, EdgeAttributionConfig("edge")
        )


def edges(model, task, name="gpt2", with_auto_circuit=True):
    device = str(model.W_E.device)
    plain, scores = plain_pass(task, name, device), eap(model, task)
    ours, passes, ratios, peers = [], [], {}, {}
    with auto_circuit(name, device) if with_auto_circuit else nullcontext() as ask:
        for part in range(ROUNDS):
            for peer in ["TransformerLens"] + ["auto-circuit"] * with_auto_circuit:
                if peer == "auto-circuit":
                    reply = ask("eap", task)
                    theirs = reply["seconds"]
                else:
                    some = task[part::ROUNDS]
                    theirs = timed(transformer_lens_eap, model, some)[0] * len(task) / len(some)
                ours.append(timed(eap, model, task)[0])
                passes.append(ours[-1] / plain())
                peers.setdefault(peer, []).append(theirs)
                ratios.setdefault(peer, []).append(theirs / ours[-1])
    print(f"EAP: {spread(ours, 2)} s, {spread(passes)} plain passes")
    for peer in peers:
        print(f"  {peer}: {spread(peers[peer])} s, {spread(ratios[peer])} times ours")
    if with_auto_circuit:
        largest = [abs(scores[name]) for name in scores.top(3)[::-1]]
        print(f"  largest scores: ours {largest}, auto-circuit's {reply['largest']}")


def bert(name="bert-base-cased"):
    """No peer has edges on a post-norm model."""
    ioi = circuits.tasks.ioi(32)
    clean, corrupt = ([f"{text} [MASK]." for text in side] for side in (ioi.clean, ioi.corrupt))
    model, task = circuits.load(name, device="cpu"), circuits.Task(clean, corrupt, ioi.answers, ioi.wrong_answers)
    plain = plain_pass(task, name)
    eap(model, task[:2])
    rounds = [(timed(eap, model, task)[0], plain()) for _ in range(ROUNDS)]
    seconds, passes = [ours for ours, _ in rounds], [ours / unit for ours, unit in rounds]
    print(f"EAP on {name}: {spread(seconds, 2)} s, {spread(passes)} plain passes", flush=True)


def screening(model):
    task = circuits.tasks.professions(128, words=data("professions/professions.json"))
    options = {"positions": "last", "metric": "nie", "progress": False}
    circuits.patch(model, task[:2], top=1, **options)
    times = []
    for _ in range(ROUNDS):
        (slow, exact), (fast, screened) = (timed(circuits.patch, model, task, top=top, **options) for top in (None, 10))
        times.append((slow, fast, fast / slow))
    slow, fast, shares = zip(*times, strict=True)
    print(f"top=10: {spread(fast)} s against {spread(slow)} s, {spread(shares, 2)} of the time")
    same = [screened.top(10, signed=signed) == exact.top(10, signed=signed) for signed in (False, True)]
    print(
        f"  {int(screened.exact.sum())} heads patched; the same ten, by absolute and signed score: {same}", flush=True
    )


def main():
    parts = chosen(__doc__, "edges", "screening", "bert")
    print(machine())
    if "bert" in parts:
        bert()
    if parts == ["bert"]:
        return
    model = circuits.load("gpt2", device="cpu")
    if "screening" in parts:
        screening(model)
    if "edges" in parts:
        edges(model, circuits.tasks.ioi(32))
        print(f"  peak resident memory, with the model: {in_fresh_process(eap_memory):.0f} MiB")


if __name__ == "__main__":
    main()
