"""Load a model by name, from a folder or from an object, with its weights as they were trained."""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from interventions.adapter.copies import twin
from interventions.adapter.encoders import HEADLESS, Classifier
from interventions.adapter.model import REVISION, Model, probe_tokens
from interventions.adapter.verifying import agree, fault_of, plain_logits, stand_in
from interventions.adapter.wrapping import FAILURES, classifies, head_of, inner_model, wrapped
from interventions.errors import UnsupportedModel, check_choice

_ADAPTER = "adapter_config.json"
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_EXAMPLES = "gpt2, distilgpt2, EleutherAI/pythia-70m, HuggingFaceTB/SmolLM2-135M-Instruct or bert-base-cased"


def load(
    name: str | os.PathLike[str] | torch.nn.Module,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    labels: Sequence[str] | None = None,
    device_map: str | dict[str, str | int] | None = None,
    trust_remote_code: bool = False,
    tokenizer: Any = None,
    revision: str | None = None,
) -> Model:
    """Load a Hugging Face model in evaluation mode: by hub name, from a folder, or from an object that you hold.

    The name or folder may be that of a PEFT adapter. An object may have adapters or be quantised. Its weights are not
    copied, and it behaves as before afterwards.

    The result is a `HookedTransformer` where TransformerLens 3 knows the name, and otherwise a
    `TransformerBridge`. Its weights are unprocessed, since folding the value biases would change what
    zero ablation means. BERT and RoBERTa load as masked language models, or as a `Classifier` if they were
    saved as sequence classifiers; `labels` then names their outputs, in order, in place of the saved names.

    Args:
        device: By default CUDA if there is one, else the CPU. Under `torchrun`, each process takes its own GPU.
        dtype: By default float32. An object keeps its own device and type.
        device_map: `"auto"` or a Hugging Face device map, to spread a causal model over devices, as a bridge.
        trust_remote_code: Run Python code that comes with the model. Only pass True for a source that you trust.
        tokenizer: By default the one that is saved with the model.
        revision: A branch, tag or commit on the hub, such as Pythia's `"step1000"`.
    """
    if isinstance(dtype, str):
        check_choice("dtype", dtype, _DTYPES)
        dtype = getattr(torch, dtype)
    if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise TypeError(f"tokenizer must come from AutoTokenizer.from_pretrained, not be a {type(tokenizer).__name__}.")
    if not isinstance(name, str | os.PathLike):
        if device_map is not None or revision is not None:
            raise ValueError("device_map= and revision= are for a name. Give them to from_pretrained instead.")
        with unannounced():
            return _load_object(name, tokenizer, device, dtype, labels)

    name = os.fspath(name)
    if device_map is not None and device is not None:
        raise ValueError("Give device= or device_map=, not both.")
    if Path(name).is_dir() and not any((Path(name) / file).is_file() for file in ("config.json", _ADAPTER)):
        raise ValueError(f"{name} has no config.json. Give a folder written by save_pretrained, or a hub name.")
    if Path(name).is_dir() and revision is not None:
        raise ValueError(f"{name} is a folder, which has no revisions. Leave revision out, or give a hub name.")
    source = _Source(name, revision, trust_remote_code, checked_device(device), device_map, dtype or torch.float32)
    with unannounced():
        try:
            model = source.model(tokenizer, labels)
        except OSError as error:
            at = "" if revision is None else f" at the revision {revision!r}"
            raise ValueError(
                f"Could not load the model {name!r}{at}. Valid: a folder written by save_pretrained, or the hub "
                f"name of a causal language model, a BERT or a RoBERTa, such as {_EXAMPLES}. The loader said: {error}"
            ) from error
    model.__dict__[REVISION] = revision
    return model


def _load_object(given: Any, tokenizer: Any, device: Any, dtype: Any, labels: Sequence[str] | None) -> Model:
    module = inner_model(given)
    if (device is not None and torch.empty(0, device=checked_device(device)).device != module.device) or (
        dtype not in (None, module.dtype)
    ):
        raise ValueError(
            f"The model is in {module.dtype} on {module.device}, and load neither copies nor changes it. "
            "Convert it first with .to(), or leave device= and dtype= out."
        )
    name = module.name_or_path or module.config.model_type
    if tokenizer is None and module.name_or_path:
        tokenizer = _saved_tokenizer([name], {"trust_remote_code": False})
    model = wrapped(given, name, tokenizer, may_copy=False)
    if labels is not None:
        _check_labels(module.config if isinstance(model, Classifier) else None, name, labels)
        model.labels = tuple(labels)
    return model


def _saved_tokenizer(names: Sequence[str], options: dict[str, Any]) -> Any:
    """The first tokenizer that is saved under one of these names. A model without one still runs on token ids."""
    from transformers import AutoTokenizer

    for name in names:
        if not Path(name).is_dir() or any(Path(name).glob("tokenizer*")) or any(Path(name).glob("vocab*")):
            with contextlib.suppress(OSError, ValueError):
                return AutoTokenizer.from_pretrained(name, **options)
    return None


@dataclass(frozen=True)
class _Source:
    """A hub name or a folder, and how it is to be loaded."""

    name: str
    revision: str | None
    trust_remote_code: bool
    device: str
    device_map: Any
    dtype: Any

    @property
    def where(self) -> dict[str, Any]:
        """The keywords that say what is read."""
        return {"trust_remote_code": self.trust_remote_code, **({"revision": self.revision} if self.revision else {})}

    def model(self, tokenizer: Any, labels: Sequence[str] | None) -> Model:
        base = self._adapted()
        config = _encoder_config(base or self.name, None if base else self.revision)
        if labels is not None:
            _check_labels(config if config and classifies(config) else None, self.name, labels)
            config.id2label = dict(enumerate(labels))
        if config and self.device_map is not None:
            raise UnsupportedModel(f"{self.name} is an encoder, which runs on one device. Leave device_map out.")
        if config and base:
            raise UnsupportedModel(f"{self.name} adapts an encoder. Open it with PEFT, and give load that object.")
        if config:
            return self._encoder(config, tokenizer)
        if base is None and tokenizer is None and not self._would_install_torchvision():
            try:
                return self._by_transformer_lens()
            except FAILURES:
                if not self._is_causal():
                    raise
        tokenizer = tokenizer or _saved_tokenizer([self.name], self.where)
        if tokenizer is None and base:
            tokenizer = _saved_tokenizer([base], {"trust_remote_code": self.trust_remote_code})
        return wrapped(self._module(), self.name, tokenizer).eval()

    def _adapted(self) -> str | None:
        """The name of the base model, if this is a PEFT adapter."""
        from transformers.utils import find_adapter_config_file, is_peft_available

        if known_to_hooked_transformer(self.name):
            return None
        with contextlib.suppress(OSError):  # the name may be one of TransformerLens's own
            if path := find_adapter_config_file(self.name, revision=self.revision):
                if not is_peft_available():
                    raise UnsupportedModel(f"{self.name} is an adapter, which needs PEFT. Run: pip install peft")
                return str(json.loads(Path(path).read_bytes())["base_model_name_or_path"])
        return None

    def _would_install_torchvision(self) -> bool:
        """TransformerLens runs pip to get that for a model that reads images, which can replace the user's torch."""
        if find_spec("torchvision") or (self.revision is None and known_to_hooked_transformer(self.name)):
            return False
        return self._reads_images()

    def _reads_images(self) -> bool:
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        config = _config(self.name, **self.where)
        return config is not None and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    def _is_causal(self) -> bool:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

        config = AutoConfig.from_pretrained(self.name, **self.where)
        remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        return not config.is_encoder_decoder and (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or remote)

    def _module(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        kind = AutoModelForImageTextToText if self._reads_images() else AutoModelForCausalLM
        options = {"dtype": self.dtype, "attn_implementation": "eager", **self.where}
        if self.device_map is not None:
            return kind.from_pretrained(self.name, device_map=self.device_map, **options)
        return kind.from_pretrained(self.name, **options).to(self.device)

    def _by_transformer_lens(self) -> Model:
        """TransformerLens's own version of the model, unless that turns out to be wrong."""
        from transformer_lens.model_bridge import TransformerBridge

        options = {"dtype": self.dtype, **{name: value for name, value in self.where.items() if value}}
        plain = self.device_map is None and self.revision is None
        if plain and known_to_hooked_transformer(self.name, self.trust_remote_code):
            model = self._hooked(options)
            if model is not None:
                return model
        place = {"device": self.device} if self.device_map is None else {"device_map": self.device_map}
        bridge = TransformerBridge.boot_transformers(self.name, **place, **options).eval()
        with contextlib.suppress(UnsupportedModel):  # a method says what is wrong with a model that is not causal
            if fault_of(bridge):
                return (stand_in(bridge) or bridge).eval()
        return bridge

    def _hooked(self, options: dict[str, Any]) -> Model | None:
        from transformer_lens import HookedTransformer
        from transformer_lens.loading_from_pretrained import get_official_model_name

        original = None
        with contextlib.suppress(OSError, ValueError):  # some of its models have no Hugging Face version
            original = replace(self, name=get_official_model_name(self.name), device="cpu")._module()
        model = HookedTransformer.from_pretrained_no_processing(
            self.name, hf_model=original, device=self.device, **options
        ).eval()
        if original is None:
            return model
        tokens = probe_tokens(model)
        with torch.no_grad(), torch.device("cpu"):
            expected = original(tokens.cpu(), use_cache=False).logits
            if not expected.isfinite().all():  # in float16 plain attention can overflow, where torch's does not
                expected = twin(original, "sdpa")(tokens.cpu(), use_cache=False).logits
        return model if agree(plain_logits(model, tokens), expected, model) else None

    def _encoder(self, config: Any, tokenizer: Any) -> Model:
        from transformer_lens.model_bridge import TransformerBridge
        from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

        where = {**self.where, "trust_remote_code": False}
        options = {"dtype": self.dtype, **where}
        with quietly():
            masked, found = AutoModelForMaskedLM.from_pretrained(
                self.name, attn_implementation="eager", output_loading_info=True, **options
            )
            load = AutoModelForSequenceClassification.from_pretrained
            original = load(self.name, **options) if classifies(config) else None
            if tokenizer is not None:
                encoder = wrapped(masked.to(self.device), self.name, tokenizer)
            else:
                masked.config.architectures = [type(masked).__name__]
                boot = partial(TransformerBridge.boot_transformers, device=self.device, **options)
                encoder = boot(self.name, hf_model=masked.to(self.device))
                # Setting a tokenizer up for a bridge can strip the frame of special tokens that it puts around a text.
                saved = AutoTokenizer.from_pretrained(self.name, **where)
                if (framing := getattr(saved, "backend_tokenizer", None)) is not None:
                    encoder.tokenizer.backend_tokenizer.post_processor = framing.post_processor
        if original is None:
            encoder.__dict__[HEADLESS] = bool(found["missing_keys"])
            return encoder.eval()
        labels = map(config.id2label.get, range(config.num_labels))
        return Classifier(encoder, head_of(original).to(self.device), labels).eval()


def check_causal(name: str) -> None:
    """Raise if `load` would not give a causal model, reading only its configuration where that is enough."""
    if _encoder_config(name):
        raise UnsupportedModel(f"{name} is an encoder. Give a causal language model, such as gpt2.")
    if _config(name, trust_remote_code=False) is None:
        load(name, device="cpu")


def size_of(name: str) -> tuple[str, int] | None:
    """A model's architecture, and roughly how many weights a token meets, from its configuration if it has one."""
    if (config := _config(name, trust_remote_code=False)) is None:
        return None
    text = config.get_text_config()
    return config.model_type, text.hidden_size * (12 * text.num_hidden_layers * text.hidden_size + text.vocab_size)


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


def _config(name: str, **where: Any) -> Any:
    """The Hugging Face configuration, or None, since TransformerLens has names and formats of its own."""
    from transformers import AutoConfig

    with contextlib.suppress(OSError, ValueError):
        return AutoConfig.from_pretrained(name, **where)


def _encoder_config(name: str, revision: str | None = None) -> Any:
    config = _config(name, revision=revision, trust_remote_code=False)
    if config is None:
        return None
    if config.model_type == "roberta" and version("transformer-lens").startswith("3."):
        raise UnsupportedModel(f"{name} is a RoBERTa, which TransformerLens loads only from version 4. Upgrade it.")
    return config if config.model_type in ("bert", "roberta") and not config.is_decoder else None


def _check_labels(config: Any, name: str, labels: Sequence[str]) -> None:
    """`config` is None unless the model is a classifier."""
    if config is None:
        raise ValueError(f"{name} is no BERT or RoBERTa sequence classifier, so it has no labels. Leave them out.")
    if isinstance(labels, str) or not len(labels) == len(set(labels)) == config.num_labels:
        raise ValueError(f"{name} has {config.num_labels} outputs. Give as many different labels, not {labels!r}.")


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
