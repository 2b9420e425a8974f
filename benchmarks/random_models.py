"""Models of real sizes with random weights, which need no download. Their words are those of the IOI task."""

import re

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import circuits

_WORD, _BOS = r" ?\w+|[^\w]", "<s>"
_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES = {
    "gpt2": ("gpt2", {}),
    "1b": (
        "llama",
        {**_LLAMA, "num_hidden_layers": 16, "vocab_size": 128_256, "tie_word_embeddings": True},
    ),  # Llama 3.2 1B
    "narrow": ("gpt2", {"n_embd": 48, "vocab_size": 512}),  # GPT-2's graph, with little arithmetic
    "tiny": ("gpt2", {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 512}),
}


def save(size, folder):
    """Write the model, and give the bytes of its weights."""
    kind, sizes = SIZES[size]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes)
    module = transformers.AutoModelForCausalLM.from_config(config)
    module.save_pretrained(folder)
    task = circuits.tasks.ioi(2000)
    words = [_BOS, "<unk>", *sorted({*re.findall(_WORD, "\n".join(task.clean + task.corrupt))})]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(_WORD), "isolated"), decoders.Fuse()
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), _BOS)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    return sum(parameter.nbytes for parameter in module.parameters())
