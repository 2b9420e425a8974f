"""Sparse dictionaries as SAELens, EleutherAI's sparsify and Gemma Scope save them. None of those libraries is needed.

Each reader gives the arguments of `Dictionary`. It folds what it can into the weights, so that one formula serves all.
It may add `processing` and `after_norm`, for `trained_on`.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from circuits.files import read_json, read_text
from circuits.results import storage
from interventions.core.errors import check_choice
from interventions.model.running.named import ATTENTIONS, EMBEDDINGS, MLP_NORM, in_block
from interventions.spaces.features.dictionary import NORMALISATIONS, TrainedOn
from interventions.tensors.layers import widen

Arguments = dict[str, Any]
Weights = dict[str, Tensor]  # a reader takes out those that it uses

SAELENS, SPARSIFY, CONFIG = "sae_weights.safetensors", "sae.safetensors", "cfg.json"
GEMMA_SCOPE, GEMMA_SCOPE_2, GEMMA_CONFIG = "params.npz", "params.safetensors", "config.json"
OURS = "dictionary.safetensors"
WEIGHT_FILES = OURS, SAELENS, SPARSIFY, GEMMA_SCOPE, GEMMA_SCOPE_2
FILES = *WEIGHT_FILES, CONFIG, GEMMA_CONFIG
_KINDS = "standard", "jumprelu", "topk", "gated"
_TRANSCODERS = [f"{kind}{skip}transcoder" for kind in ("", "jumprelu_", "topk_") for skip in ("", "skip_")]

_UNPROCESSED = {"center_writing_weights": False, "fold_ln": False, "fold_value_biases": False}
_SPARSIFY_SETTINGS = {"activation", "d_in", "expansion_factor", "k", "multi_topk", "normalize_decoder", "num_latents"}
_SPARSIFY_SETTINGS |= {"signed", "skip_connection", "transcode"}

# For names within a block: the site's letter, and what to add to the layer. These hooks are our sites in every model.
_HOOKS = {"hook_resid_pre": ("r", 0), "hook_in": ("r", 0), "hook_out": ("r", 1), "hook_mlp_out": ("m", 0)}
_HOOKS |= {"hook_attn_out": ("a", 0), "attn.hook_z": ("z", 0), "attn.o.hook_in": ("z", 0)}
# These are the outputs of modules, to which a model may do more before they are part of its stream.
_OUTPUTS = {"": ("r", 1), "hook_resid_post": ("r", 1)}
_OUTPUTS |= dict.fromkeys(["mlp", "mlp.hook_out", MLP_NORM], ("m", 0))
_OUTPUTS |= dict.fromkeys([*ATTENTIONS, "attn.hook_out"], ("a", 0))
TRANSCODER_HOOKS = {"ln2.hook_normalized": "normalised", "ln2.hook_out": "mlp_input", "mlp.hook_in": "mlp_input"}
TRANSCODER_HOOKS |= {"hook_resid_mid": "stream", "hook_mlp_in": "stream"}

# What Gemma Scope calls a kind of dictionary in a path: the site's letter, and what it reads.
_GEMMA_KINDS = {"res": ("r", None), "mlp": ("m", None), "att": ("z", None), "transcoders": ("m", "normalised")}
_GEMMA_2_KINDS: dict[str, tuple[str, str | None]] = {
    "resid_post": ("r", None),
    "mlp_out": ("m", None),
    "attn_out": ("z", None),
}
_GEMMA_2_KINDS |= {"transcoder": ("m", "mlp_input")}
_GEMMA_2_INPUTS = {"output": "resid_post", f"{MLP_NORM}.output": "mlp_out", "self_attn.o_proj.input": "attn_out"}
_GEMMA_2_INPUTS |= {"pre_feedforward_layernorm.output": "transcoder"}


def site_named(name: str) -> str | None:
    """Our name for a TransformerLens hook such as `blocks.5.hook_resid_post`, or a module such as `layers.5.mlp`."""
    if name in EMBEDDINGS:
        return "r0"
    layer, inner = in_block(name) or (0, None)
    if inner not in _HOOKS | _OUTPUTS:
        return None
    letter, later = (_HOOKS | _OUTPUTS)[inner]
    return f"{letter}{layer + later}"


def trained_on(name: str, processing: Mapping[str, bool], after_norm: bool) -> TrainedOn:
    """What remains to be checked in a model, for a dictionary whose site was given as `name`."""
    place = in_block(name)
    if name not in EMBEDDINGS and (place is None or place[1] not in _OUTPUTS):
        return TrainedOn("", after_norm, processing)
    is_module = "hook_" not in name  # so it was trained on the Hugging Face model
    return TrainedOn(name, after_norm, {**_UNPROCESSED, **processing} if is_module else processing)


def read_folder(folder: Path, site: str | None) -> Arguments:
    """The dictionary in a folder. `site` is the user's, if they gave one."""
    folder = Path(os.path.abspath(folder))  # the hub's links are not followed, since their targets have no names
    if (folder / OURS).is_file():
        kind, saved = storage.load(folder / OURS, "Save the dictionary again.")
        if kind != "Dictionary":
            raise ValueError(f"{OURS} holds a {kind}. Give a folder that Dictionary.save has written.")
        return saved | {"trained_on": TrainedOn(**saved["trained_on"])}
    if (folder / GEMMA_SCOPE).is_file():
        return _checked(_gemma_scope, _widened(folder / GEMMA_SCOPE), folder.as_posix(), site)
    if (folder / GEMMA_SCOPE_2).is_file():
        config = settings(folder / GEMMA_CONFIG) if (folder / GEMMA_CONFIG).is_file() else {}
        return _checked(_gemma_scope_2, _widened(folder / GEMMA_SCOPE_2), config, folder.as_posix())
    if not (folder / CONFIG).is_file():
        raise ValueError(f"there is no {CONFIG} beside the weights. Copy the dictionary's whole folder.")
    config = settings(folder / CONFIG)
    if (folder / SAELENS).is_file():
        return _checked(_saelens, _widened(folder / SAELENS), config)
    module = folder.parent.name if re.fullmatch(r"seed[0-9]+", folder.name) else folder.name
    return _checked(_sparsify, _widened(folder / SPARSIFY), config, module)


def settings(path: Path) -> dict[str, Any]:
    config = read_json(read_text(path))
    if not isinstance(config, dict):
        raise ValueError(f"{path.name} does not hold a dictionary's settings. Download it again.")
    return config


def read_object(module: Any) -> Arguments:
    """The dictionary in a SAELens `SAE` or a sparsify `SparseCoder`."""
    if not (hasattr(module, "state_dict") and hasattr(getattr(module, "cfg", None), "to_dict")):
        raise TypeError(
            f"Expected a folder, a hub id, a SAELens SAE or a sparsify SparseCoder, not a {type(module).__name__}. "
            "For weights of your own, use circuits.Dictionary(site, encoder, decoder)."
        )
    weights = {name: widen(value.detach().cpu()) for name, value in module.state_dict().items()}
    if "encoder.weight" in weights:
        return _checked(_sparsify, weights, module.cfg.to_dict(), "")
    return _checked(_saelens, weights, module.cfg.to_dict())


def _widened(path: Path) -> Weights:
    return {name: widen(value) for name, value in tensors(path).items()}


def tensors(path: Path) -> Weights:
    """A file's weights in their own type. Those of a safetensors file are mapped, and read only when they are used."""
    try:
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
        with torch.device("cpu"):
            return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, BadZipFile, EOFError, ValueError) as error:
        raise ValueError(
            f"{path.name} is cut short or damaged, or is only a Git LFS pointer ({error!s:.100}). Download it again."
        ) from error


@contextmanager
def using_up(weights: Weights) -> Iterator[None]:
    """Raise if the reader of a file lacks a weight, or leaves one unused, so that its features would be wrong."""
    remedy = "Use weights and settings that belong together, or download them again."
    try:
        yield
    except KeyError as error:
        raise ValueError(f"it lacks {error}, which its architecture needs. {remedy}") from error
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"its weights and settings do not fit together ({error!s:.200}). {remedy}") from error
    if weights:
        raise ValueError(f"it has the weight {min(weights)!r:.80}, for which its architecture has no use. {remedy}")


def _checked(reader: Callable[..., Arguments], weights: Weights, *given: Any) -> Arguments:
    with using_up(weights):
        return reader(weights, *given)


def _flag(config: Mapping[str, Any], name: str, default: bool = False) -> bool:
    value = config.get(name, default)
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r:.80} in its settings. Set it to true or false, as it was in training.")
    return value


def _k(config: Mapping[str, Any]) -> Any:
    if config["k"] is None:
        raise ValueError("it keeps the k largest features, but k is null in its settings. Set k as it was in training.")
    return config["k"]


def _saelens(weights: Weights, config: Mapping[str, Any]) -> Arguments:
    stated = {name: value for name, value in (config.get("metadata") or {}).items() if value is not None}
    config = {**config, **stated}  # before version 6, all of it was at the top
    architecture, k = _saelens_architecture(config)
    transcodes = architecture in _TRANSCODERS
    encoder, decoder, offset = weights.pop("W_enc").T, weights.pop("W_dec"), weights.pop("b_dec")
    threshold: Tensor | float = 0.0
    if architecture == "gated":  # its gate and its magnitude share a direction, so the gate is a threshold
        factors, bias = weights.pop("r_mag").exp(), weights.pop("b_mag")
        encoder, threshold = encoder * factors[:, None], (bias - weights.pop("b_gate") * factors).clamp(min=0)
    else:
        bias = weights.pop("b_enc")
    if architecture.startswith("jumprelu"):
        saved = weights.pop("log_threshold").exp() if "log_threshold" in weights else weights.pop("threshold")
        threshold = saved.clamp(min=0)
    if not transcodes and _flag(config, "apply_b_dec_to_input", True):
        bias = bias - encoder @ offset
    if k is not None and _flag(config, "rescale_acts_by_decoder_norm"):
        norms = decoder.norm(dim=1)
        encoder, bias, decoder = encoder * norms[:, None], bias * norms, decoder / norms.clamp_min(1e-30)[:, None]
    found: Arguments = {"encoder": encoder, "decoder": _scaled(decoder, weights), "bias": bias, "offset": offset}
    found |= {"threshold": threshold, "k": k, "skip": weights.pop("W_skip") if "skip" in architecture else None}
    found |= {"normalise": _saelens_normalisation(config), "neuronpedia": config.get("neuronpedia_id")}
    return found | _saelens_site(config, transcodes)


def _scaled(decoder: Tensor, weights: Weights) -> Tensor:
    """The decoder times any factor that was tuned for each feature after training."""
    for name in weights.keys() & {"scaling_factor", "finetuning_scaling_factor"}:
        decoder = decoder * weights.pop(name)[:, None]
    return decoder


def _saelens_architecture(config: Mapping[str, Any]) -> tuple[str, int | None]:
    """The architecture, and its k if it has one."""
    architecture = config.get("architecture", "standard")
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    check_choice("activation function", function, ("relu", "topk"))
    options = config.get("activation_fn_kwargs") or {}
    if function == "topk" and architecture in ("standard", "topk"):
        architecture = "abstopk" if options.get("signed") else "topk"
    if architecture not in (*_KINDS, *_TRANSCODERS):
        raise ValueError(
            f"its architecture is {architecture!r:.80}, and we read only {', '.join(_KINDS)} and their transcoders. "
            "SAELens's save_inference_model turns a batch top-k or Matryoshka dictionary into one of those."
        )
    if architecture.startswith("topk"):
        return architecture, _k(options if "k" in options else config)
    if function == "topk" or (architecture == "standard" and config.get("k") is not None):
        raise ValueError(
            f"its settings are those of a top-k dictionary, but its architecture is {architecture!r}. Keep the one of "
            "the two that it was trained with."
        )
    return architecture, None


def _saelens_site(config: Mapping[str, Any], transcodes: bool) -> Arguments:
    """The site, a transcoder's input, and how the model's weights were processed."""
    hook, output = config.get("hook_name") or config.get("hook_point") or "", config.get("hook_name_out")
    if any(config.get(f"hook_{name}") is not None for name in ("head_index", "point_head_index", "head_index_out")):
        raise ValueError("it was trained on a single head. Use a dictionary of all the heads of a layer.")
    options = config.get("model_from_pretrained_kwargs") or {}
    if options.get("refactor_factored_attn_matrices") and (site_named(hook) or "").startswith("z"):
        raise ValueError(
            "it was trained with refactor_factored_attn_matrices, which rotates the heads' outputs. Use a dictionary "
            "of the model's own heads."
        )
    processing = dict(_UNPROCESSED) if config.get("hf_hook_name") else {}
    processing |= {name: bool(options[name]) for name in _UNPROCESSED if options.get(name) is not None}
    if not transcodes:
        if output not in (None, "", hook):
            raise ValueError(
                f"it reads {hook} and predicts {output}, but its architecture is an autoencoder's. Give it that of a "
                f"transcoder in {CONFIG}."
            )
        return {"site": hook, "processing": processing}
    layer, inner = in_block(hook) or (-1, "")
    predicted = in_block(output or "")
    reads = TRANSCODER_HOOKS.get(inner, "unknown")
    if predicted is not None and layer not in (-1, predicted[0]):
        raise ValueError(f"it reads {hook} and predicts {output}, in another layer. Use a transcoder of one MLP.")
    if reads == "mlp_input" and processing.get("fold_ln"):  # the norm's gain and bias were in the MLP's weights
        reads = "normalised"
    return {"site": output, "reads": reads, "after_norm": inner.startswith("ln2"), "processing": processing}


def _saelens_normalisation(config: Mapping[str, Any]) -> str:
    name = config.get("normalize_activations") or "none"
    if name not in NORMALISATIONS:
        raise ValueError(
            f"normalize_activations is {name!r:.80}, which needs statistics that are not saved with the weights. Load "
            "it with SAELens's SAE.from_pretrained, which folds those in, and give that object to Dictionary.load."
        )
    return str(name)


def _sparsify(weights: Weights, config: Mapping[str, Any], module: str) -> Arguments:
    """Only the name of its folder says which module it was trained on. A transcoder reads that module's input."""
    activation = "signed" if config.get("signed") else config.get("activation", "topk")
    check_choice("activation", activation, ("topk", "groupmax"))
    if unknown := [name for name, value in config.items() if value and name not in _SPARSIFY_SETTINGS]:
        raise ValueError(
            f"its setting {unknown[0]!r:.80} is none of sparsify's, and may change its features. If it does not, "
            f"remove it from {CONFIG}."
        )
    encoder, bias, offset = weights.pop("encoder.weight"), weights.pop("encoder.bias"), weights.pop("b_dec")
    reads = None
    if _flag(config, "transcode"):
        reads = "unknown" if module.endswith(MLP_NORM) else "mlp_input"
    return {
        "site": module,
        "encoder": encoder,
        "decoder": weights.pop("W_dec"),
        "bias": bias if reads else bias - encoder @ offset,
        "offset": offset,
        "skip": weights.pop("W_skip") if _flag(config, "skip_connection") else None,
        "k": _k(config),
        "grouped": activation == "groupmax",
        "reads": reads,
    }


def _gemma_scope(weights: Weights, path: str, site: str | None) -> Arguments:
    """Its site is only in its path, as in `gemma-scope-2b-pt-res/layer_4/width_16k/average_l0_71`."""
    match = re.fullmatch(r".*gemma-scope-[^/]*?-(res|mlp|att|transcoders)\b(.*)", path)
    kind, inner = match.groups() if match else ("", "")
    layers = re.findall(r"/layer_([0-9]{1,9})", inner)
    found = _jumprelu(weights)
    if layers:
        found |= _gemma_site(*_GEMMA_KINDS[kind], int(layers[-1]))
    if kind == "transcoders":
        found["reads"] = "normalised"
    if (kind == "res" and "/embedding" in inner) or site == "r0":
        # It was trained on the embeddings before Gemma multiplies them by the root of their width.
        factor = len(found["offset"]) ** 0.5
        found |= {"site": "r0", "encoder": found["encoder"] / factor}
        found |= {"decoder": found["decoder"] * factor, "offset": found["offset"] * factor}
    return found


def _gemma_scope_2(weights: Weights, config: Mapping[str, Any], path: str) -> Arguments:
    """Its site is in its path, as in `resid_post/layer_12_width_16k_l0_medium`, and in any settings beside it."""
    check_choice("architecture", config.get("architecture", "jump_relu"), ("jump_relu",))
    found = _jumprelu(weights)
    if "affine_skip_connection" in weights or config.get("affine_connection"):
        found["skip"] = weights.pop("affine_skip_connection").T
    layer, inner = in_block(config.get("hf_hook_point_in") or "") or (0, "")
    if match := re.search(rf"/({'|'.join(_GEMMA_2_KINDS)})(?:_all)?/layer_([0-9]{{1,9}})[^/]*$", path):
        return found | _gemma_site(*_GEMMA_2_KINDS[match[1]], int(match[2]))
    if inner in _GEMMA_2_INPUTS:
        return found | _gemma_site(*_GEMMA_2_KINDS[_GEMMA_2_INPUTS[inner]], layer)
    return found


def _gemma_site(letter: str, reads: str | None, layer: int) -> Arguments:
    """Gemma Scope numbers the stream by the layer that it leaves."""
    return {"site": f"{letter}{layer + (letter == 'r')}", "reads": reads}


def _jumprelu(weights: Weights) -> Arguments:
    """Gemma Scope's dictionaries do not take the decoder's bias from their input."""
    for name in list(weights):
        weights[name.lower()] = weights.pop(name)
    return {
        "site": None,
        "encoder": weights.pop("w_enc").T,
        "decoder": _scaled(weights.pop("w_dec"), weights),
        "bias": weights.pop("b_enc"),
        "offset": weights.pop("b_dec"),
        "threshold": weights.pop("threshold").clamp(min=0),
        "processing": dict(_UNPROCESSED),
    }
