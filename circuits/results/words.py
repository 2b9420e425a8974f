"""The sentences by which a page says what was run, and what its names and columns mean."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from interventions.core.masks import KNOCKOUT

METRICS = {
    "logit_diff": "the logit of the answer minus that of the wrong answer",
    "prob_diff": "the probability of the answer minus that of the wrong answer",
    "log_prob": "the log-probability of the answer",
    "prob": "the probability of the answer",
    "relative_prob": "the change in the answer's probability, as a share of what it was",
    "logit": "the logit of the answer minus the mean logit of all tokens",
    "accuracy": "the share of prompts on which the right answer wins",
    "kl": "the Kullback-Leibler divergence from the model's clean prediction, in nats, where 0 is no change",
    "verdict": "what a judge says of the model's reply, from 0 to 1",
    "kl_per_token": "the KL divergence from the model's clean prediction, as a mean over the answer's tokens",
    "log_prob_per_token": "the mean log-probability of the answer's tokens",
    "nie": "the natural indirect effect, which is the relative rise in p(wrong answer) / p(answer)",
    "perplexity": "the exponential of the mean loss of a token, where lower is better",
}
SOURCES = {
    "corrupt": "its value on the corrupt prompt",
    "zero": "zero",
    "mean": "its mean",
    "position_mean": "its mean at that position",
}

# For each method: what it does. Those in the first group change a part of the model, and so have a source.
_INTERVENING = {
    "patch": "Activation patching changes one part of the model at a time, and measures the effect exactly.",
    "path_patch": "Path patching changes one part at a time, and lets the change reach only the chosen receivers.",
    "knockout": "Attention knockout keeps some tokens from attending to others, and measures the effect exactly.",
    "attribute": "Attribution patching estimates from gradients what patching each part would do.",
    "feature_edges": "Gradients estimate how much of each feature's effect passes through each later feature.",
    "greedy": "Greedy search patches a growing set of parts, and each time adds the part with the largest effect.",
    "acdc": "ACDC (automatic circuit discovery) removes each edge in turn, unless that harms the metric too much.",
    "discover": "discover ranks the parts by gradients, learns a mask over the best, and improves it by exact tests.",
    "prune": "Pruning learns a gate for each part, so that a few parts behave like the whole model.",
    "nested_masks": "Nested masks learn a ranking of the parts whose top is a good circuit at every size.",
    "diffmask": "DiffMask+ learns the few parts that together flip the answer when they are patched.",
    "evaluate": "A circuit was run with everything outside it ablated.",
    "faithfulness": "Circuits were run with everything outside them ablated, beside random ones of the same size.",
    "explore": "Circuits of several sizes were run with everything outside them ablated.",
    "compare": "Each method's circuit was run with everything outside it ablated.",
    "completeness": "Parts of a circuit were removed from the circuit and from the whole model, to compare the harm.",
    "minimality": "Each member of a circuit was removed in turn, with everything outside the circuit ablated.",
    "hypothesis_tests": "A circuit was put through the statistical tests of Shi et al. 2024.",
    "describe": "One part of the model was patched, and what it reads and writes was measured.",
    "subnetworks": "The model was pruned several times, from different seeds, to see which parts always stay.",
    "generalisation": "Pruned subnetworks were tested on several sets of texts.",
    "interaction": "Parts were ablated together and one by one, to see whether their effects add up.",
}
_OTHERS = {
    "total_effect": "The corrupt prompts were compared with the clean ones, with nothing patched.",
    "behaviour": "The model was run on each prompt, with nothing patched.",
    "logit_lens": "The logit lens reads a prediction from the residual stream after each layer.",
    "logit_attribution": "Logit attribution measures what each part adds directly to the answer's logit.",
    "attribution_graph": "An attribution graph traces a prediction back to the tokens, through neurons or features.",
    "graph_check": "The top nodes of an attribution graph were ablated, to test what it predicts.",
    "align": "Distributed alignment search learns the directions of a site whose patch gives the target answer.",
    "interchange": "Only a learned subspace was given its value on the corrupt prompt, beside three controls.",
    "steering": "A direction was added to one site at a time, and the model's replies were judged.",
    "probe": "A linear classifier was trained on each site's activations, and tested on other texts.",
    "fit_lens": "For each layer, a map was fitted that lets the unembedding read its residual stream.",
    "composition": "The weights show how much of what each head writes is read by each later head.",
    "copying": "The weights show whether a head raises the logits of the tokens that it attends to.",
    "generate": "The model continued each prompt.",
    "sinks": "Each head's attention was searched for sinks: tokens that draw attention from all queries alike.",
    "attention_targets": "Each head's attention to several kinds of token was measured.",
    "interference": "The gradients of several tasks were compared.",
    "finetune": "Some weights of the model were trained on texts.",
    "finetune_classifier": "The model was trained as a classifier.",
    "continual": "The model learned several classification tasks one after another, and was tested after each.",
    "bias study": "Parts of the model were fine-tuned on balanced texts, and each new model was tested for bias.",
    "rank_heads": "Heads were ranked by how strongly the loss on the texts depends on them.",
    "degradation": "A growing share of the model was silenced, and its perplexity on the texts was measured.",
    "paired perplexity": "Texts were classified by how much their perplexity changes when some heads are silenced.",
    "stability": "A method was repeated with other seeds or samples of the pairs, to see which parts it always finds.",
    "roc": "Circuits of growing size were compared with a reference circuit.",
    "evaluation": "The model scored the sentences of a benchmark.",
    "from_mib": "This was read from a graph file of EAP-IG or MIB.",
    "circuit": "The members of this circuit were given by name.",
    "combined": "This circuit was combined from others.",
}

COLUMNS = {
    "low": "The lower end of the 95% interval.",
    "high": "The upper end of the 95% interval.",
    "count": "How many pairs the mean is over.",
    "log_ratio": "The mean of log(1 + NIE), which a few extreme pairs do not dominate.",
    "exact": "Whether the score was measured by patching. If not, it is an estimate from gradients.",
    "kept": "Whether the final mask keeps this part.",
    "serves": "The query heads that share this key or value.",
    "token": "The prompt's token at that position.",
    "label": "Your own label.",
    "writer_label": "Your own label for the feature that the edge comes from.",
    "reader_label": "Your own label for the feature that the edge leads to.",
    "layer": "The layer, counted from 0.",
    "size": "How many members the circuit has.",
    "faithfulness": "How much of the behaviour the circuit keeps: 0 is everything ablated, and 1 the whole model.",
    "kl": "The KL divergence of the circuit's prediction from the whole model's, in nats. Lower is closer.",
    "degree": "The mean attention that a head's strongest sink gets from the queries that can see it.",
    "top_degree": "The same, summed over the head's few strongest sinks.",
    "deviation": "How unevenly the queries attend to the sink. Near 0, they all attend alike.",
    "cst": "The share of sinks that are common tokens, such as special tokens and the full stop.",
    "similarity": "Over-smoothing: the mean cosine between the vectors of a text's tokens.",
    "eigenvalue": "Attention leaves at most the square root of this share of the spread between tokens.",
    "bound": "A lower bound of the largest eigenvalue, which limits how much of the tokens' spread attention leaves.",
    "overlap": "Attention to the same token in the other text of a pair, or elsewhere in a single text.",
    "induction": "Attention to the token that followed another occurrence of this one.",
    "previous": "Attention to the token before.",
    "next": "Attention to the token after.",
    "self": "Attention of a token to itself.",
    "separators": "Attention to [SEP], or to the tokens that begin and end a text.",
    "acc": "The mean accuracy over all tasks after the last was learned, in percent.",
    "fgt": "Forgetting: the points of accuracy that the earlier tasks have lost since each was learned.",
    "auc": "The area under the ROC curve: 0.5 is chance, and 1 a perfect separation.",
    "eer": "The equal error rate: the error at the threshold where both kinds of error are equally common.",
    "higher in": "The class whose texts get the higher scores.",
    "BLiMP": "The share of sentence pairs in which the grammatical one is preferred. Higher is better.",
    "StereoSet lm": "The share of related sentences that are preferred to an unrelated one. Higher is better.",
    "perplexity": "The exponential of the mean loss of a token. Lower is better.",
}
_ENDINGS = {
    "_low": "The lower end of the 95% interval of {}.",
    "_high": "The upper end of the 95% interval of {}.",
    "_sd": "The standard deviation of {} over the runs.",
    "_agnostic": "As {}, but choosing among the classes of all tasks.",
}
_NAMES = {
    r"\ba\d+\.h\d+": "a9.h7 is head 7 of layer 9, both counted from 0.",
    r"\ba\d+(?![.\d<])": "a5 is all the heads of layer 5, counted from 0.",
    r"\bm\d+(?![.\d])": "m3 is the MLP of layer 3.",
    r"\bm\d+\.n\d+": "m3.n120 is neuron 120 of the MLP of layer 3.",
    r"(?<![\w@])s\d+(?=$|[\s@+]|->)": "s3 is the mixer of layer 3, which mixes tokens without attention.",
    r"(?<![\w@])e\d+(?=$|[\s@+]|->)": "e3 is what layer 3 adds from an embedding of its own.",
    r"->a\d+(?![.\d])": "a3 is the one input of all the heads of layer 3.",
    r"\br\d+": "r4 is the residual stream that enters layer 4.",
    r"\.f\d+": "r6.f123 is feature 123 of the dictionary at r6.",
    r"\.error": "r6.error is what the dictionary at r6 fails to reconstruct.",
    r"\binput\b": "input is the embedding.",
    r"->": "x->y is the edge along which y reads what x wrote.",
    r"<[qkv]>": "<q>, <k> and <v> are a head's query, key and value.",
    r"<g>": "<g> is the gate on a head's output.",
    r"<mask>": "<mask> is a head's attention mask.",
    r"<pattern>": "<pattern> is a head's attention pattern.",
    r"\+": "Parts that are joined by + were patched together.",
    r"@": "After @ comes the position in the prompt.",
}


def what_is_tested(about: Mapping[str, Any]) -> list[str]:
    """The task's behaviour and slots, from a result's provenance. Only some tasks name them."""
    if not (task := about["settings"].get("about")):
        return []
    sentences = [f"The task tests {task['behaviour']}.", task["sentence"]]
    if slots := [f"{{{name}}} is {meaning}" for name, meaning in task.get("slots", {}).items()]:
        sentences.append(f"In its prompts, {'; '.join(slots)}.")
    return sentences


def what_was_run(about: Mapping[str, Any]) -> list[str]:
    """The method, model, data, intervention and metric, from a result's provenance."""
    method, settings = about["method"], about["settings"]
    verb, _, inner = method.partition(" of ")  # as in "stability of prune"
    sentences = [(_INTERVENING | _OTHERS).get(name, "") for name in (verb, inner)]
    if method == "evaluate" and not about["source"]:
        sentences = ["The whole model was run."]
    if about["model"]:
        task = f" of {about['task']}" if about["task"] not in ("", "texts", "task") else ""
        data = f", and the data are {about['pairs']:,} examples{task}" if about["pairs"] else ""
        sentences.append(f"The model is {about['model']}{data}.")
    if isinstance(hooks := settings.get("hooks"), list | tuple) and hooks:
        sentences.append(f"It ran under these hooks: {'; '.join(hooks)}.")
    if method in _INTERVENING and about["source"] in SOURCES:
        sentences.append(_intervention(about["source"], about["direction"], settings))
    if about["source"].startswith(KNOCKOUT):
        sentences.append(blocked(about))
    if (noise := settings.get("noise")) and about["source"] in ("corrupt", ""):
        sentences.append(
            f"A corrupt prompt is the clean one with Gaussian noise on the embeddings at {noise['positions']}. Its "
            f"standard deviation is {noise['scale']:g} times that of all embeddings, and each example is one draw."
        )
    if about["metric"] in METRICS:
        sentences.append(f"The metric is {about['metric']}: {METRICS[about['metric']]}.")
    return [sentence for sentence in sentences if sentence]


def read_token(settings: Mapping[str, Any]) -> str:
    """What `positions="last"` meant in a run. An encoder is read at its mask, or at its first token."""
    return "the token that gives the answer" if settings.get("bidirectional") else "the last token"


def blocked(about: Mapping[str, Any]) -> str:
    """What a knockout does."""
    queries, keys = about["settings"].get("positions", "all"), about["source"].removeprefix(KNOCKOUT)
    return f"In a knockout, the queries at {queries} cannot attend to the keys at {keys}."


def _intervention(source: str, direction: str, settings: Mapping[str, Any]) -> str:
    positions = settings.get("positions", "all")
    known = {"all": "at all positions", "last": f"at {read_token(settings)}", "each": "at one position at a time"}
    where = known.get(positions, f"at the positions {positions}")
    if settings.get("effect") == "direct":
        return (
            f"The corrupt prompt is run with a part held at its clean value, {where}, and compared with the clean run."
        )
    if direction == "denoise":
        return f"The corrupt prompt is run, and a patched part gets its value on the clean prompt, {where}."
    return f"The clean prompt is run, and a patched or ablated part gets {SOURCES[source]}, {where}."


def meaning_of_names(names: Iterable[str]) -> str:
    """How to read the kinds of name that occur."""
    text = " ".join(names)
    return " ".join(meaning for pattern, meaning in _NAMES.items() if re.search(pattern, text))


def meanings(columns: Iterable[str], own: Mapping[str, str]) -> dict[str, str]:
    """The meaning of each column that has one. A key of `own` that ends in `*` covers all columns that start so."""
    known, found = {**COLUMNS, **own}, {}
    for column in map(str, columns):
        start = next((key for key in own if key.endswith("*") and column.startswith(key[:-1])), None)
        ending = next((ending for ending in _ENDINGS if column.endswith(ending)), None)
        if column in known:
            found[column] = known[column]
        elif start is not None:
            found[f"{start[:-1]}…"] = own[start]
        elif ending is not None:
            found[column] = _ENDINGS[ending].format(column.removesuffix(ending))
    return {column: meaning for column, meaning in found.items() if meaning}


def with_interval(value: float, low: float, high: float, form: str = ".3g") -> str:
    """A figure for a sentence. An interval that is NaN is left out."""
    return f"{value:{form}}" + f" (95% interval {low:{form}} to {high:{form}})" * bool(low <= high)
