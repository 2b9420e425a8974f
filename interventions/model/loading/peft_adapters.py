"""Open PEFT adapters with PEFT's own loader, and refuse those that our methods would not run as PEFT does.

We run a model's layers without PEFT's wrapper, and on parts of a prompt. That is right for an adapter that lives in a
layer and changes each token by itself, as LoRA does.
"""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from interventions.core.errors import UnsupportedModel

ADAPTER_CONFIG = "adapter_config.json"
KNOWN_ADAPTERS = "_adapters_at_loading"  # where a bridge's module notes the adapters whose layers it holds

_WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_OBSTACLES = {
    "ADAPTION_PROMPT": "gives attention a prompt of its own, beside the heads",
    "LILY": "weighs its experts by a mean over all tokens of the batch",
    "POLY": "needs a task id from PEFT's wrapper",
    "SHADOW": "runs a second network beside the model",
    "XLORA": "is mixed by a first pass of PEFT's wrapper",
}


def adapters_of(module: nn.Module) -> dict[str, Any]:
    """The configuration of each adapter, by its name. Those that are switched off count, since that can change."""
    return getattr(module, "peft_config", {})


def check_adapters(configs: Iterable[Any], name: str) -> None:
    for config in configs:
        if obstacle := _obstacle(config):
            raise UnsupportedModel(
                f"{name} has an adapter that {obstacle}, so our methods can't run it as PEFT does. Adapters within the "
                "layers work, such as LoRA, DoRA and IA3. To study the rest of the model, delete or unload this one."
            )


def _obstacle(config: Any) -> str | None:
    if config.is_prompt_learning:
        return "adds tokens from outside the layers, as prompt and prefix tuning do"
    if getattr(config, "alora_invocation_tokens", None):
        return "PEFT's wrapper switches on at certain tokens (an activated LoRA)"
    if getattr(config, "sample_at_inference", False):
        return "draws random numbers in each pass (sample_at_inference)"
    return _OBSTACLES.get(config.peft_type)


def check_no_new_adapter(module: nn.Module, name: str) -> None:
    """PEFT adds an adapter to the layers that a bridge shares with the user's model, but to no others of the bridge."""
    adapters = adapters_of(module).keys()
    if added := adapters - vars(module).get(KNOWN_ADAPTERS, adapters):
        raise UnsupportedModel(
            f"The adapter {min(added)!r} was added to {name} after circuits.load, so some of its layers may be left "
            "out. Give your model to circuits.load again."
        )


def saved_adapter(name: str, revision: str | None) -> Any:
    """The configuration of the adapter that is saved under this name, or None if that is no adapter."""
    from transformers.utils import find_adapter_config_file, is_peft_available

    path = None
    with suppress(OSError):  # the name may be one of TransformerLens's own
        path = find_adapter_config_file(name, revision=revision)
    if path is None:
        return None
    if not is_peft_available():
        raise UnsupportedModel(f"{name} is an adapter, which needs PEFT. Run: pip install peft")
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(str(Path(path).parent))
    check_adapters([config], name)
    if any(Path(name, file + index).is_file() for file in _WHOLE_WEIGHTS for index in ("", ".index.json")):
        raise UnsupportedModel(
            f"{name} holds both a whole model and an adapter, which may have been merged into it already. Move one of "
            "them to another folder."
        )
    if config.task_type not in (None, "CAUSAL_LM") or not config.base_model_name_or_path:
        raise UnsupportedModel(
            f"{name} does not name a causal language model as its base. Open it with PEFT, and give load that object."
        )
    return config


def with_adapter(module: Any, config: Any, name: str, revision: str | None) -> Any:
    """PEFT's wrapper around the base model, with every weight of the saved adapter in its place."""
    from peft import PeftModel, load_peft_weights

    old_rows = len(module.get_input_embeddings().weight)
    rows = _saved_rows(module, load_peft_weights(name, "cpu", revision=revision)) or old_rows
    if rows != old_rows:
        module.resize_token_embeddings(rows, mean_resizing=False)
    tables = [module.get_input_embeddings().weight.data, module.get_output_embeddings().weight.data]
    for table in tables:
        table[old_rows:] = torch.nan  # so that we can tell whether the adapter has brought the new tokens' weights
    try:
        with warnings.catch_warnings():
            # PEFT's strict mode would also refuse its own files, in which it writes some embeddings twice.
            warnings.filterwarnings("ignore", ".*unexpected adapter keys")
            warnings.filterwarnings("error", r".*(missing adapter keys|unexpected adapter keys.*\.\d+\.)")
            tuned = PeftModel.from_pretrained(module, name, config=config, revision=revision, torch_device="cpu")
    except (UserWarning, RuntimeError, LookupError, ValueError) as error:
        raise UnsupportedModel(
            f"The adapter {name} does not fit its base model, {config.base_model_name_or_path}. Build the model that "
            f"it was trained on, open the adapter with PEFT, and give load that object. PEFT said: {error!s:.400}"
        ) from error
    if rows > old_rows and not _knows_tokens(module, old_rows, rows):
        raise UnsupportedModel(
            f"The adapter {name} adds {rows - old_rows} tokens, but lacks their embedding or their unembedding, which "
            "would be drawn at random. Save it again with save_embedding_layers=True."
        )
    for table in tables:
        table[old_rows:].nan_to_num_(0.0)  # these rows are unused, since the adapter has its own copy of the layer
    return tuned


def _saved_rows(module: Any, saved: dict[str, torch.Tensor]) -> int | None:
    """The size of the vocabulary, if the adapter was saved with a whole embedding or unembedding."""
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    paths = [path for path, part in module.named_modules() if part in ends]
    wrappers = "", "base_layer.", "token_adapter.base_layer."
    endings = tuple(f".{path}.{wrapper}weight" for path in paths for wrapper in wrappers)
    return next((len(weight) for key, weight in saved.items() if key.endswith(endings)), None)


@torch.no_grad()
def _knows_tokens(module: Any, first: int, last: int) -> bool:
    embeddings = module.get_input_embeddings()(torch.arange(first, last, device=module.device))
    unembedding = module.get_output_embeddings()
    logits = unembedding(next(unembedding.parameters()).new_zeros(1, unembedding.weight.shape[1]))
    return bool(embeddings.isfinite().all() and logits.isfinite().all())
