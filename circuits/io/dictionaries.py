"""Sparse dictionaries as SAELens, EleutherAI's sparsify and Gemma Scope save them. None of those libraries is needed.

Each reader gives the arguments of `Dictionary`. It folds what it can into the weights, so that one formula serves all.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from circuits.io.decoding import read_json, read_text
from interventions.errors import check_choice
from interventions.features.dictionary import NORMALISATIONS
from interventions.layers import widen

Arguments = dict[str, Any]
Weights = Mapping[str, Tensor]

SAELENS, SPARSIFY, GEMMA_SCOPE, CONFIG = "sae_weights.safetensors", "sae.safetensors", "params.npz", "cfg.json"
WEIGHT_FILES = SAELENS, SPARSIFY, GEMMA_SCOPE
_KINDS = "standard", "jumprelu", "topk", "gated"
_TRANSCODERS = [f"{kind}{skip}transcoder" for kind in ("", "jumprelu_", "topk_") for skip in ("", "skip_")]

# For a block's TransformerLens hooks and Hugging Face modules: the site's letter, and what to add to the layer.
_HOOKS = {"hook_resid_pre": ("r", 0), "hook_in": ("r", 0), "hook_resid_post": ("r", 1), "hook_out": ("r", 1)}
_HOOKS |= {"hook_mlp_out": ("m", 0), "mlp.hook_out": ("m", 0), "hook_attn_out": ("a", 0), "attn.hook_out": ("a", 0)}
_HOOKS |= {"attn.hook_z": ("z", 0), "attn.o.hook_in": ("z", 0)}
_MODULES = {"": ("r", 1), "mlp": ("m", 0), "attention": ("a", 0), "attn": ("a", 0), "self_attn": ("a", 0)}
_EMBEDDINGS = "hook_embed", "embed.hook_out", "embed_in", "embed_tokens"
_TRANSCODER_INPUTS = {"ln2.hook_normalized": "normalised", "ln2.hook_out": "mlp_input", "mlp.hook_in": "mlp_input"}
_TRANSCODER_INPUTS |= {"hook_resid_mid": "stream", "hook_mlp_in": "stream"}


def site_named(name: str) -> str | None:
    """Our name for a TransformerLens hook such as `blocks.5.hook_resid_post`, or a module such as `layers.5.mlp`."""
    if name in _EMBEDDINGS:
        return "r0"
    match = re.fullmatch(r"(?:\w+\.)*?(blocks|layers|h)\.([0-9]{1,9})\.?(.*)", name)
    if match is None:
        return None
    found = (_HOOKS if match[1] == "blocks" and match[3] else _MODULES).get(match[3])
    return None if found is None else f"{found[0]}{int(match[2]) + found[1]}"


def read_folder(folder: Path, origin: str) -> Arguments:
    """The dictionary in a folder. Gemma Scope's site is only in the path that it came from, which is `origin`."""
    if (folder / GEMMA_SCOPE).is_file():
        return _checked(_gemma_scope, _tensors(folder / GEMMA_SCOPE), origin)
    if not (folder / CONFIG).is_file():
        raise ValueError(f"there is no {CONFIG} beside the weights. Copy the dictionary's whole folder.")
    config = read_json(read_text(folder / CONFIG))
    if not isinstance(config, dict):
        raise ValueError(f"{CONFIG} does not hold a dictionary's settings. Download it again.")
    if (folder / SAELENS).is_file():
        return _checked(_saelens, _tensors(folder / SAELENS), config)
    return _checked(_sparsify, _tensors(folder / SPARSIFY), config, folder.absolute().name)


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


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return {name: widen(torch.from_numpy(arrays[name])) for name in arrays.files}
        with torch.device("cpu"):
            return {name: widen(value) for name, value in safetensors.torch.load_file(path).items()}
    except (safetensors.SafetensorError, BadZipFile, EOFError, ValueError) as error:
        raise ValueError(
            f"{path.name} is cut short or damaged, or is only a Git LFS pointer ({error!s:.100}). Download it again."
        ) from error


def _checked(reader: Callable[..., Arguments], *given: Any) -> Arguments:
    try:
        return reader(*given)
    except KeyError as error:
        raise ValueError(
            f"it lacks {error}, which its architecture needs. Use weights and settings that belong together."
        ) from error
    except (RuntimeError, TypeError, AttributeError) as error:
        raise ValueError(
            f"its weights and settings do not fit together ({error!s:.200}). Download it again."
        ) from error


def _saelens(weights: Weights, config: Mapping[str, Any]) -> Arguments:
    config = {**config, **(config.get("metadata") or {})}  # before version 6, all of it was at the top
    architecture, k = _saelens_architecture(config)
    transcodes = architecture in _TRANSCODERS
    encoder, decoder, offset = weights["W_enc"].T, weights["W_dec"], weights["b_dec"]
    threshold: Tensor | float = 0.0
    if (
        architecture == "gated"
    ):  # its gate and its magnitude share a direction, so the gate is a threshold on the magnitude
        factors, bias = weights["r_mag"].exp(), weights["b_mag"]
        encoder, threshold = encoder * factors[:, None], (bias - weights["b_gate"] * factors).clamp(min=0)
    else:
        bias = weights["b_enc"]
    if architecture.startswith("jumprelu"):
        threshold = (weights["log_threshold"].exp() if "log_threshold" in weights else weights["threshold"]).clamp(
            min=0
        )
    if config.get("apply_b_dec_to_input", True) and not transcodes:
        bias = bias - encoder @ offset
    if k is not None and config.get("rescale_acts_by_decoder_norm"):
        norms = decoder.norm(dim=1)
        encoder, bias, decoder = encoder * norms[:, None], bias * norms, decoder / norms.clamp_min(1e-30)[:, None]
    for name in weights.keys() & {"scaling_factor", "finetuning_scaling_factor"}:
        decoder = decoder * weights[name][:, None]
    hook = config.get("hook_name") or config.get("hook_point") or ""
    found: Arguments = {"encoder": encoder, "decoder": decoder, "bias": bias, "offset": offset, "threshold": threshold}
    found |= {"k": k, "normalise": _saelens_normalisation(config), "neuronpedia": config.get("neuronpedia_id")}
    if transcodes:
        found |= {"site": config.get("hook_name_out"), "skip": weights["W_skip"] if "skip" in architecture else None}
        return found | {"reads": _transcoder_input(hook)}
    centred = (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights", False)
    return found | {"site": hook, "centred": centred and not (site_named(hook) or "").startswith("z")}


def _saelens_architecture(config: Mapping[str, Any]) -> tuple[str, int | None]:
    """The architecture, and its k if it has one."""
    architecture, k = config.get("architecture", "standard"), config.get("k")
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    check_choice("activation function", function, ("relu", "topk"))
    if function == "topk":
        options = config["activation_fn_kwargs"]
        architecture, k = "abstopk" if options.get("signed") else "topk", options["k"]
    if architecture not in (*_KINDS, *_TRANSCODERS):
        raise ValueError(
            f"its architecture is {architecture!r:.80}, and we read only {', '.join(_KINDS)} and their transcoders. "
            "SAELens's save_inference_model turns a batch top-k or Matryoshka dictionary into one of those."
        )
    if config.get("hook_head_index", config.get("hook_point_head_index")) is not None:
        raise ValueError("it was trained on a single head. Use a dictionary of all the heads of a layer.")
    return architecture, (config["k"] if k is None else k) if architecture.startswith("topk") else None


def _saelens_normalisation(config: Mapping[str, Any]) -> str:
    name = config.get("normalize_activations") or "none"
    if name not in NORMALISATIONS:
        raise ValueError(
            f"normalize_activations is {name!r:.80}, which needs statistics that are not saved with the weights. Load "
            "it with SAELens's SAE.from_pretrained, which folds those in, and give that object to Dictionary.load."
        )
    return str(name)


def _transcoder_input(hook: str) -> str | None:
    """What a transcoder reads. It is "unknown" if the hook is none of an MLP's inputs."""
    return _TRANSCODER_INPUTS.get(hook.split(".", 2)[-1], "unknown")


def _sparsify(weights: Weights, config: Mapping[str, Any], module: str) -> Arguments:
    """Only the name of its folder says which module it was trained on."""
    activation = "signed" if config.get("signed") else config.get("activation", "topk")
    check_choice("activation", activation, ("topk", "groupmax"))
    encoder, bias, offset = weights["encoder.weight"], weights["encoder.bias"], weights["b_dec"]
    transcodes = bool(config.get("transcode"))
    return {
        "site": module,
        "encoder": encoder,
        "decoder": weights["W_dec"],
        "bias": bias if transcodes else bias - encoder @ offset,
        "offset": offset,
        "skip": weights.get("W_skip"),
        "k": config["k"],
        "grouped": activation == "groupmax",
        "reads": "mlp_input" if transcodes else None,
    }


def _gemma_scope(weights: Weights, origin: str) -> Arguments:
    weights = {name.lower(): value for name, value in weights.items()}
    kinds = re.findall(r"gemma-scope-[^/\\]*?-(res|mlp|att|transcoders)\b", origin)
    layers, site = re.findall(r"layer_([0-9]{1,9})", origin), None
    if kinds and layers:
        letter = {"res": "r", "att": "z"}.get(kinds[-1], "m")
        site = f"{letter}{int(layers[-1]) + (letter == 'r')}"
    return {
        "site": site,
        "encoder": weights["w_enc"].T,
        "decoder": weights["w_dec"],
        "bias": weights["b_enc"],
        "offset": weights["b_dec"],
        "threshold": weights["threshold"].clamp(min=0),
        "reads": "normalised" if kinds[-1:] == ["transcoders"] else None,
    }
