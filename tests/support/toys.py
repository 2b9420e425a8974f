"""Toy models that need no download: a random one of each family, and one with a known circuit."""

import numpy as np
import torch
import transformer_lens
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformer_lens.model_bridge import TransformerBridge

import circuits

FAMILIES = ("gpt2", "neox", "llama")
HAS_HOOKED = "HookedTransformer" in dir(transformer_lens) and hasattr(transformer_lens, "loading_from_pretrained")

BOS = "<s>"
FEMALE, MALE = ["nurse", "dancer", "woman", "queen"], ["pilot", "farmer", "man", "king"]
_WORDS = "The the old young registered said that ran because went home he she it they New York Paris Los Angeles"
_PIECES = [BOS, "<unk>", "\n", " ", ",", ".", "13", "52", "01", "The", "she", "he"]
VOCABULARY = _PIECES + [f" {word}" for word in [*_WORDS.split(), *FEMALE, *MALE]]


def tokenizer(adds_bos=False):
    """One token for each word, with its leading space."""
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|\d\d|[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=BOS, eos_token=BOS, pad_token=BOS)


def config(family, **changes):
    shared = {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 32}
    sizes = {**shared, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, **changes}
    if family == "gpt2":
        return transformers.GPT2Config(**{"n_inner": 12, **sizes})
    if family == "neox":
        return transformers.GPTNeoXConfig(intermediate_size=12, rotary_pct=0.5, hidden_dropout=0.1, **sizes)
    kind = {"llama": transformers.LlamaConfig, "gemma2": transformers.Gemma2Config}[family]
    return kind(intermediate_size=12, num_key_value_heads=2, head_dim=8, **sizes)


def random_model(family, **changes):
    return randomised(transformers.AutoModelForCausalLM.from_config(config(family, **changes)))


def randomised(model):
    """Weights come from NumPy, so that pinned values outlast changes to the libraries' initialisation."""
    rng = np.random.default_rng(0)
    for name, parameter in sorted((name.replace("embed_out", "lm_head"), x) for name, x in model.named_parameters()):
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.tensor(rng.normal(is_scale, 0.25, parameter.shape), dtype=torch.float32)
    return model.eval()


KNOWN_NODES = {"a0.h1", "m0", "a1.h2"}
KNOWN_EDGES = {"input->a0.h1<v>", "a0.h1->m0", "m0->a1.h2<v>", "a1.h2->logits"}


def known_model():
    """A GPT-2 that passes a word's gender along a0.h1, m0 and a1.h2 to the logits of " she" and " he".

    Feature i of the stream is dimension 2i minus dimension 2i + 1, which LayerNorm's centring leaves alone.
    Feature 0 is large and constant, so the norm hardly varies. The circuit uses features 1 to 4, and all other
    heads and neurons are random within features 8 to 15.
    """
    model = random_model("gpt2", num_hidden_layers=2, tie_word_embeddings=False, activation_function="relu")
    feature = torch.eye(32)[::2] - torch.eye(32)[1::2]
    idle = feature[8:].T @ feature[8:] / 2  # projects onto the features outside the circuit
    body = model.transformer
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(name.endswith("weight"))
        for writes in body.wte.weight, body.wpe.weight, model.lm_head.weight:
            writes.copy_(writes @ idle / 4)
        body.wte.weight += 8 * feature[0]
        for words, sign in (FEMALE, 1), (MALE, -1):
            body.wte.weight[[VOCABULARY.index(f" {word}") for word in words]] += sign * feature[1]
        for block, head, reads, writes in (body.h[0], 1, 1, 2), (body.h[1], 2, 3, 4):
            for layer in block.attn.c_attn, block.mlp.c_fc:
                layer.weight.copy_(idle @ layer.weight)
            for layer in block.attn.c_proj, block.mlp.c_proj:
                layer.weight.copy_(layer.weight @ idle / 4)
            # With zero queries and keys the head averages its context.
            qkv, out = block.attn.c_attn.weight.view(32, 3, 4, 8), block.attn.c_proj.weight.view(4, 8, 32)
            qkv[:, :, head], out[head] = 0, 0
            qkv[:, 2, head, 0], out[head, 0] = feature[reads], 2 * feature[writes]
        mlp = body.h[0].mlp
        for neuron, sign in (0, 1), (1, -1):
            mlp.c_fc.weight[:, neuron], mlp.c_proj.weight[neuron] = sign * feature[2], sign * feature[3]
        model.lm_head.weight[VOCABULARY.index(" she")] = 4 * feature[4]
        model.lm_head.weight[VOCABULARY.index(" he")] = -4 * feature[4]
    return model


CORE, REDUNDANT = ["a0.h0", "a0.h1", "m1"], ["a0.h2", "a0.h3", "a1.h0", "a1.h1"]


def planted_model():
    """A GPT-2 in which two heads are both needed, and any one of four others will do. Features are `known_model`'s.

    Each of these heads copies the gender of a five-token prompt, at strength 1. The core's copies meet in feature 2,
    which m1 turns into x / 2 + clip(x), so that the second matters less than the first: ablating them is
    super-additive. The others' meet in feature 3, which m1 clips.
    """
    model = random_model("gpt2", num_hidden_layers=2, tie_word_embeddings=False, activation_function="relu")
    feature, body = torch.eye(32)[::2] - torch.eye(32)[1::2], model.transformer
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(parameter.ndim == 1 and name.endswith("weight"))
        body.wte.weight += 80 * feature[0]  # so that a norm divides by 20, and reading a feature gives a tenth
        for words, sign in (FEMALE, 1), (MALE, -1):
            body.wte.weight[[VOCABULARY.index(f" {word}") for word in words]] += sign * feature[1]
        for layer, head, writes in [(0, 0, 2), (0, 1, 2), (0, 2, 3), (0, 3, 3), (1, 0, 3), (1, 1, 3)]:
            attention = body.h[layer].attn
            attention.c_attn.weight.view(32, 3, 4, 8)[:, 2, head, 0] = 10 * feature[1]
            attention.c_proj.weight.view(4, 8, 32)[head, 0] = 5 * feature[writes]
        mlp = body.h[1].mlp
        bends = [(2, 0, 1.5, 4), (2, -1, -1, 4), (3, 0, 1, 5), (3, -1, -1, 5)]  # reads, bias, slope, writes
        for neuron, ((reads, bias, slope, writes), sign) in enumerate((b, s) for b in bends for s in (1, -1)):
            mlp.c_fc.weight[:, neuron], mlp.c_fc.bias[neuron] = 10 * sign * feature[reads], bias
            mlp.c_proj.weight[neuron] = sign * slope * feature[writes]
        for word, reads, scale in (" she", 4, 15), (" he", 4, -15), (" it", 5, 30), (" they", 5, -30):
            model.lm_head.weight[VOCABULARY.index(word)] = scale * feature[reads]
    return model


def planted_task():
    words = [(word, verb) for word in FEMALE + MALE for verb in ("said that", "ran because")]
    answers = [(" she", " he") if word in FEMALE else (" he", " she") for word, _ in words]
    return circuits.Task([f"The {word} {verb}" for word, verb in words], None, *zip(*answers, strict=True))


def known_task():
    verbs = ("said that", "ran because", "went home because")
    pairs = [
        (a, b, verb)
        for verb in verbs
        for ours, theirs in ((FEMALE, MALE), (MALE, FEMALE))
        for a, b in zip(ours, theirs, strict=True)
    ]
    return circuits.Task.from_template(
        [f"The {{who}} {verb}" for *_, verb in pairs],
        [{"who": a} for a, *_ in pairs],
        [{"who": b} for _, b, _ in pairs],
        [" she" if a in FEMALE else " he" for a, *_ in pairs],
        [" he" if a in FEMALE else " she" for a, *_ in pairs],
    )


def mixed_task(**options):
    """Pairs of several lengths, with the clean prompt longer, shorter and equal."""
    return circuits.Task.from_template(
        ["The {who} said that", "The {who} went home because", "The old {who} ran because"] * 2,
        [{"who": who} for who in ("nurse", "registered nurse", "pilot", "king", "young old dancer", "farmer")],
        [{"who": who} for who in ("man", "man", "young woman", "queen", "king", "queen")],
        [" she", " she", " he", " he", " she", " he"],
        [" he", " he", " she", " she", " he", " she"],
        **options,
    )


def save(model, folder, adds_bos=False):
    model.save_pretrained(folder)
    tokenizer(adds_bos).save_pretrained(folder)
    return folder


def bridge(folder, processed, dtype=torch.float32):
    model = TransformerBridge.boot_transformers(str(folder), device="cpu", dtype=dtype)
    if processed:
        model.enable_compatibility_mode(disable_warnings=True)
    return model


def hooked(folder, family, processed):
    """The folder's model as a `HookedTransformer`, through TransformerLens 3's own converters."""
    from transformer_lens.pretrained import weight_conversions as convert

    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rotary = {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": False}
    llama = {"normalization_type": "RMS", "gated_mlp": True, "n_key_value_heads": 2, "final_rms": True, "eps": 1e-6}
    converter, settings = {
        "gpt2": (convert.convert_gpt2_weights, {"act_fn": "gelu_new"}),
        "neox": (
            convert.convert_neox_weights,
            {"act_fn": "gelu", "parallel_attn_mlp": True, "rotary_dim": 4, **rotary},
        ),
        "llama": (convert.convert_llama_weights, {"act_fn": "silu", "rotary_dim": 8, **llama, **rotary}),
    }[family]
    sizes = {"n_layers": 3, "d_model": 32, "n_ctx": 32, "d_head": 8, "d_mlp": 12, "d_vocab": len(VOCABULARY)}
    cfg = transformer_lens.HookedTransformerConfig(**sizes, **settings, device="cpu")
    if processed:
        cfg.normalization_type += "Pre"
    weights = converter(original, cfg)
    model = transformer_lens.HookedTransformer(cfg, transformers.AutoTokenizer.from_pretrained(folder))
    model.load_and_process_state_dict(
        weights,
        fold_ln=processed,
        center_writing_weights=processed and family != "llama",
        center_unembed=processed,
        fold_value_biases=processed,
    )
    return model.eval()


ENCODERS = ("bert",) if HAS_HOOKED else ("bert", "roberta")
LABELS = ("yes", "maybe", "no")


_RELATIVE = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
_FROM_TWO = {"max_position_embeddings": 26}  # these number their positions from after the padding's id
ENCODER_SETTINGS = {
    "bert": {"type_vocab_size": 2},
    "roberta": {"type_vocab_size": 1, **_FROM_TWO},
    "distilbert": {"hidden_dim": 12},
    "xlm-roberta": {"type_vocab_size": 1, **_FROM_TWO},
    "electra": {"embedding_size": 16},
    "mpnet": _FROM_TWO,
    "deberta": _RELATIVE,
    "deberta-v2": {**_RELATIVE, "share_att_key": True, "position_buckets": 8, "norm_rel_ebd": "layer_norm"},
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2}
    | {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3},
}


def save_encoder(folder, family, classifies=False, scrambled=True, **changes):
    """A random encoder, whose tokenizer frames texts as the real one does."""
    bert = family not in ("roberta", "xlm-roberta", "mpnet")
    special = ["[PAD]", "[CLS]", "[SEP]", "[MASK]"] if bert else ["<pad>", "<s>", "</s>", "<mask>"]
    pad, first, end, mask = special
    pieces = ["<unk>", *special, *dict.fromkeys(piece.strip() for piece in VOCABULARY[4:])]
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    second = f"$B:1 {end}:1" if bert else f"{end} $B {end}"
    core.post_processor = processors.TemplateProcessing(
        f"{first} $A {end}", f"{first} $A {end} {second}", special_tokens=[(first, 2), (end, 3)]
    )
    names = {"pad_token": pad, "cls_token": first, "sep_token": end, "mask_token": mask, "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 12}
    more = {"max_position_embeddings": 24, "pad_token_id": 1, "initializer_range": 0.1}
    more |= ENCODER_SETTINGS.get(family, {}) | changes
    settings = transformers.AutoConfig.for_model(
        family, vocab_size=len(pieces), id2label=dict(enumerate(LABELS)), **sizes, **more
    )
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForMaskedLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind.from_config(settings)
    (randomised(model) if scrambled else model).save_pretrained(folder)
    return folder


def hooked_encoder(folder):
    from transformer_lens.pretrained.weight_conversions import convert_bert_weights

    original = transformers.BertForPreTraining.from_pretrained(folder)
    sizes = {"n_layers": 3, "d_model": 32, "n_ctx": 24, "d_head": 8, "d_mlp": 12, "d_vocab": original.config.vocab_size}
    cfg = transformer_lens.HookedTransformerConfig(
        **sizes, act_fn="gelu", eps=1e-12, attention_dir="bidirectional", device="cpu"
    )
    model = transformer_lens.HookedEncoder(cfg, transformers.AutoTokenizer.from_pretrained(folder))
    model.load_state_dict(convert_bert_weights(original, cfg), strict=False)
    return model.eval()
