"""Load a model by name, from a folder or from an object, with its weights as they were trained."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from interventions.core.errors import UnsupportedModel, check_choice
from interventions.model.anatomy.copies import twin
from interventions.model.anatomy.encoders import Classifier, encodes_text
from interventions.model.anatomy.outline import REVISION, Model, check_kind, probe_tokens
from interventions.model.loading.peft_adapters import ADAPTER_CONFIG, saved_adapter, with_adapter
from interventions.model.loading.pretrained import HUB_ERRORS, commit_of, pretrained, unannounced
from interventions.model.loading.verifying import agree, corrected, plain_logits
from interventions.model.loading.wrapping import FAILURES, classifies, inner_model, wrapped
from interventions.tensors.devices import full_precision, own_turn

_COMMITS = "_loaded_commits"  # where `load` notes what `revision_of` gives
_OTHER_TASKS = ("Classification", "QuestionAnswering", "MultipleChoice", "RewardModel")  # ends of the names of classes
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_EXAMPLES = "gpt2, distilgpt2, EleutherAI/pythia-70m, HuggingFaceTB/SmolLM2-135M-Instruct or bert-base-cased"


@own_turn()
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
    copied, and it behaves as before afterwards. A checkpoint that lacks a weight is refused, and so is an adapter that
    acts only through PEFT's wrapper.

    The result is a `HookedTransformer` where TransformerLens 3 knows the name, and otherwise a
    `TransformerBridge`. Its weights are unprocessed, since folding the value biases would change what
    zero ablation means. A text encoder loads as a masked language model, or as a `Classifier` if it was
    saved as a sequence classifier; `labels` then names their outputs, in order, in place of the saved names.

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
    if Path(name).is_dir() and not any((Path(name) / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        raise ValueError(f"{name} has no config.json. Give a folder written by save_pretrained, or a hub name.")
    if Path(name).is_dir() and revision is not None:
        raise ValueError(f"{name} is a folder, which has no revisions. Leave revision out, or give a hub name.")
    source = _Source(name, revision, trust_remote_code, checked_device(device), device_map, dtype or torch.float32)
    with unannounced():
        try:
            model = source.model(tokenizer, labels)
        except HUB_ERRORS as error:
            at = "" if revision is None else f" at the revision {revision!r}"
            raise ValueError(
                f"Could not load the model {name!r}{at}. Valid: a folder written by save_pretrained, or the hub "
                f"name of a causal language model or a text encoder, such as {_EXAMPLES}. If the hub can't be "
                "reached, check your connection and proxy, or set HF_HUB_OFFLINE=1 to use what you have downloaded. "
                f"The loader said: {type(error).__name__}: {error}"
            ) from error
    model.__dict__[REVISION] = revision
    model.__dict__[_COMMITS] = source.commits
    return model


def revision_of(model: Model) -> dict[str, str]:
    """The commit of each hub repository that `load` read the model from. An adapter has its own and its base's.

    A folder has none. Nor has an object, since transformers keeps no record of it.
    """
    return dict(vars(model).get(_COMMITS, {}))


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
        tokenizer = _saved_tokenizer(name, {"trust_remote_code": False})
    model = wrapped(given, name, tokenizer, may_copy=False)
    if labels is not None:
        _check_labels(module.config if isinstance(model, Classifier) else None, name, labels)
        model.labels = tuple(labels)
    return model


def _saved_tokenizer(name: str, where: dict[str, Any]) -> Any:
    """The tokenizer that is saved under this name, if there is one. A model without one still runs on token ids."""
    from transformers import AutoTokenizer

    if not Path(name).is_dir() or any(Path(name).glob("tokenizer*")) or any(Path(name).glob("vocab*")):
        with contextlib.suppress(*HUB_ERRORS, ValueError):
            return AutoTokenizer.from_pretrained(name, **where)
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
    commits: dict[str, str] = field(default_factory=dict)  # of what has been read so far

    @property
    def where(self) -> dict[str, Any]:
        """The keywords that say what is read."""
        return {"trust_remote_code": self.trust_remote_code, **({"revision": self.revision} if self.revision else {})}

    def model(self, tokenizer: Any, labels: Sequence[str] | None) -> Model:
        adapter = None if known_to_hooked_transformer(self.name) else saved_adapter(self.name, self.revision)
        base = replace(self, name=adapter.base_model_name_or_path, revision=adapter.revision) if adapter else self
        config = _encoder_config(base.name, base.revision)
        if labels is not None:
            _check_labels(config if config and classifies(config) else None, self.name, labels)
            config.id2label = dict(enumerate(labels))
        if config and self.device_map is not None:
            raise UnsupportedModel(f"{self.name} is an encoder, which runs on one device. Leave device_map out.")
        if adapter and (config or saved_adapter(base.name, base.revision)):
            raise UnsupportedModel(
                f"{self.name} adapts an encoder or another adapter. Open it with PEFT, and give load that object."
            )
        if config:
            return self._encoder(config, tokenizer)
        base._check_task()
        if adapter is None and tokenizer is None and not self._would_install_torchvision():
            try:
                return self._by_transformer_lens()
            except UnsupportedModel:
                raise
            except FAILURES:
                if not self._is_causal():
                    raise
        module = base._module()
        if tokenizer is None:
            tokenizer = _saved_tokenizer(self.name, self.where)
        if adapter:
            module = with_adapter(module, adapter, self.name, self.revision)
            self.commits.update(commit_of(self.name, self.revision, ADAPTER_CONFIG))
            tokenizer = tokenizer or _saved_tokenizer(base.name, base.where)
        return wrapped(module, self.name, tokenizer).eval()

    def _check_task(self) -> None:
        """With tied embeddings, a reward model would load as a language model, and lack no weight."""
        config = _config(self.name, **self.where)
        check_kind(config, self.name)
        for kind in getattr(config, "architectures", None) or ():
            if kind.endswith(_OTHER_TASKS):
                raise UnsupportedModel(
                    f"{self.name} was saved as a {kind}, and we can study such a head only on a text encoder. To "
                    "study its logits for the next token instead, open it with AutoModelForCausalLM, and give load "
                    "that object. Unless its embeddings are tied, those logits are random."
                )

    def _read(self, kind: Any, name: str, new_head: bool = False, **options: Any) -> tuple[Any, list[str]]:
        found = pretrained(kind, name, new_head, **options)
        self.commits.update(commit_of(name, self.revision, "config.json"))
        return found

    def from_pretrained(self, name: str, **options: Any) -> Any:
        """TransformerLens calls this in place of the Hugging Face class's own, which would not mind missing weights."""
        from transformer_lens.model_bridge.sources import transformers as sources

        architecture = sources.determine_architecture_from_hf_config(options["config"])
        return self._read(sources.get_hf_model_class_for_architecture(architecture), name, **options)[0]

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
            return self._read(kind, self.name, device_map=self.device_map, **options)[0]
        return self._read(kind, self.name, **options)[0].to(self.device)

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
        bridge = TransformerBridge.boot_transformers(self.name, model_class=self, **place, **options).eval()
        return corrected(bridge).eval()

    @full_precision()
    def _hooked(self, options: dict[str, Any]) -> Model | None:
        from transformer_lens import HookedTransformer
        from transformer_lens.loading_from_pretrained import get_official_model_name

        original = None
        official = get_official_model_name(self.name)
        if _config(official, **self.where) is not None:  # some of its models have no Hugging Face version
            original = replace(self, name=official, device="cpu")._module()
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
        """A sequence classifier, a masked language model, or the encoder alone if it was saved with neither head."""
        from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

        where = {**self.where, "trust_remote_code": False}
        kind = AutoModelForSequenceClassification if classifies(config) else AutoModelForMaskedLM
        options = {"config": config, "dtype": self.dtype, "attn_implementation": "eager", **where}
        module, drawn = self._read(kind, self.name, new_head=not classifies(config), **options)
        module = (module.base_model if drawn else module).to(self.device)
        return wrapped(module, self.name, _saved_tokenizer(self.name, where) if tokenizer is None else tokenizer)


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


def _config(name: str, **where: Any) -> Any:
    """The Hugging Face configuration, or None, since TransformerLens has names and formats of its own."""
    from transformers import AutoConfig

    with contextlib.suppress(*HUB_ERRORS, ValueError):
        return AutoConfig.from_pretrained(name, **where)


def _encoder_config(name: str, revision: str | None = None) -> Any:
    config = _config(name, revision=revision, trust_remote_code=False)
    return config if encodes_text(config) else None


def _check_labels(config: Any, name: str, labels: Sequence[str]) -> None:
    """`config` is None unless the model is a classifier."""
    if config is None:
        raise ValueError(f"{name} is no sequence classifier, so it has no labels. Leave them out.")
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
