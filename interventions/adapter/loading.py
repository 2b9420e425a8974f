"""Load a model by name or from a folder, with its weights as they were trained."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from interventions.adapter.classifier import Classifier, FirstToken
from interventions.adapter.encoders import HEADLESS
from interventions.adapter.model import Model
from interventions.errors import UnsupportedModel, check_choice

_DTYPES = ("float32", "float64", "bfloat16", "float16")
_EXAMPLES = "gpt2, distilgpt2, EleutherAI/pythia-70m, HuggingFaceTB/SmolLM2-135M-Instruct or bert-base-cased"


def load(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = torch.float32,
    labels: Sequence[str] | None = None,
    device_map: str | dict[str, str | int] | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a Hugging Face model, by hub name or from a folder, in evaluation mode.

    The result is a `HookedTransformer` where TransformerLens 3 knows the name, and otherwise a
    `TransformerBridge`. Its weights are unprocessed, since folding the value biases would change what
    zero ablation means. BERT and RoBERTa load as masked language models, or as a `Classifier` if they were
    saved as sequence classifiers; `labels` then names their outputs, in order, in place of the saved names.

    Args:
        device: By default CUDA if there is one, else the CPU. Under `torchrun`, each process takes its own GPU.
        device_map: `"auto"` or a Hugging Face device map, to spread a causal model over devices, as a bridge.
        trust_remote_code: Run Python code that comes with the model. Only pass True for a source that you trust.
    """
    import transformer_lens
    from transformer_lens.model_bridge import TransformerBridge

    name = os.fspath(name)
    if isinstance(dtype, str):
        check_choice("dtype", dtype, _DTYPES)
        dtype = getattr(torch, dtype)
    if device_map is not None and device is not None:
        raise ValueError("Give device= or device_map=, not both.")
    device = checked_device(device)
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise ValueError(f"{name} has no config.json. Give a folder written by save_pretrained, or a hub name.")

    with unannounced():
        try:
            config = _encoder_config(name)
            if labels is not None:
                _relabel(config, name, labels)
            if config and device_map is not None:
                raise UnsupportedModel(f"{name} is an encoder, which runs on one device. Leave device_map out.")
            if config:
                return _load_encoder(name, config, device, dtype)
            options = {"dtype": dtype, **({"trust_remote_code": True} if trust_remote_code else {})}
            if device_map is not None:
                return TransformerBridge.boot_transformers(name, device_map=device_map, **options).eval()
            if known_to_hooked_transformer(name, trust_remote_code):
                hooked = transformer_lens.HookedTransformer
                return hooked.from_pretrained_no_processing(name, device=device, **options).eval()
            return TransformerBridge.boot_transformers(name, device=device, **options).eval()
        except OSError as error:
            raise ValueError(
                f"Could not load the model {name!r}. Valid: a folder written by save_pretrained, or the hub "
                f"name of a causal language model, a BERT or a RoBERTa, such as {_EXAMPLES}. The loader said: {error}"
            ) from error


def check_causal(name: str) -> None:
    """Raise if `load` would not give a causal model, reading only its configuration where that is enough."""
    from transformers import AutoConfig

    if _encoder_config(name):
        raise UnsupportedModel(f"{name} is an encoder. Give a causal language model, such as gpt2.")
    try:
        AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):  # it may have a name or format of TransformerLens's own
        load(name, device="cpu")


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """TransformerLens draws initial weights before it overwrites them, and announces every load and short name."""

    def wanted(record: logging.LogRecord) -> bool:
        return "model_name alias" not in record.getMessage()

    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore", DeprecationWarning)
        logging.root.addFilter(wanted)
        try:
            yield
        finally:
            logging.root.removeFilter(wanted)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Load without Hugging Face's reports on heads that are missing or left over."""
    from transformers.utils import logging as reports

    level = reports.get_verbosity()
    reports.set_verbosity_error()
    try:
        yield
    finally:
        reports.set_verbosity(level)


def _encoder_config(name: str) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):  # TransformerLens has names and formats of its own
        return None
    if config.model_type == "roberta" and version("transformer-lens").startswith("3."):
        raise UnsupportedModel(f"{name} is a RoBERTa, which TransformerLens loads only from version 4. Upgrade it.")
    return config if config.model_type in ("bert", "roberta") and not config.is_decoder else None


def _classifies(config: Any) -> bool:
    return any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())


def _relabel(config: Any, name: str, labels: Sequence[str]) -> None:
    if config is None or not _classifies(config):
        raise ValueError(f"{name} is no BERT or RoBERTa sequence classifier, so it has no labels. Leave them out.")
    if isinstance(labels, str) or not len(labels) == len(set(labels)) == config.num_labels:
        raise ValueError(f"{name} has {config.num_labels} outputs. Give as many different labels, not {labels!r}.")
    config.id2label = dict(enumerate(labels))


def _load_encoder(name: str, config: Any, device: str, dtype: Any) -> Model:
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

    classifies = _classifies(config)
    with quietly():
        options = {
            "dtype": dtype,
            "attn_implementation": "eager",
            "output_loading_info": True,
            "trust_remote_code": False,
        }
        masked, found = AutoModelForMaskedLM.from_pretrained(name, **options)
        original = (
            AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, trust_remote_code=False)
            if classifies
            else None
        )
        masked.config.architectures = [type(masked).__name__]
        encoder = TransformerBridge.boot_transformers(name, hf_model=masked.to(device), device=device, dtype=dtype)
    # Setting a tokenizer up for a bridge can strip the frame of special tokens that it puts around a text.
    if (
        framing := getattr(AutoTokenizer.from_pretrained(name, trust_remote_code=False), "backend_tokenizer", None)
    ) is not None:
        encoder.tokenizer.backend_tokenizer.post_processor = framing.post_processor
    if original is None:
        vars(encoder)[HEADLESS] = bool(found["missing_keys"])
        return encoder.eval()
    if config.model_type == "bert":
        head = FirstToken(original.classifier, original.bert.pooler.dense)
    else:
        head = FirstToken(original.classifier.out_proj, original.classifier.dense)
    return Classifier(encoder, head.to(device), map(config.id2label.get, range(config.num_labels))).eval()


def checked_device(device: str | torch.device | None) -> str:
    if device is None:
        if not torch.cuda.is_available():
            return "cpu"
        own = os.environ.get("LOCAL_RANK")
        return "cuda" if own is None else f"cuda:{int(own) % torch.cuda.device_count()}"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device!r} cannot be used ({error}). Try 'cpu'.") from error
    return str(device)


def known_to_hooked_transformer(name: str, trust_remote_code: bool = False) -> bool:
    """For a few names that class turns remote code on by itself, so those go to a bridge unless it was asked for."""
    if not version("transformer-lens").startswith("3.") or Path(name).is_dir():
        return False
    from transformer_lens.loading_from_pretrained import NEED_REMOTE_CODE_MODELS, get_official_model_name

    try:
        official = get_official_model_name(name)
    except ValueError:
        return False
    remote = official.startswith((*NEED_REMOTE_CODE_MODELS, "Qwen/Qwen3", "microsoft/phi-"))
    return (trust_remote_code or not remote) and not any(family in official.lower() for family in ("bert", "t5"))
