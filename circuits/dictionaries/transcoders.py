"""Sets of transcoders as circuit-tracer, Gemma Scope and EleutherAI's clt-training save them, without those libraries.

A file's format is known by the names of its weights. Safetensors files are mapped and not read, so a set that is larger
than memory opens at once.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

import torch
import yaml
from torch import Tensor

from circuits.dictionaries import Dictionary, downloaded, formats
from circuits.files import PathLike, errors_in, read_text
from interventions.core.errors import check_choice, check_count
from interventions.model.running.named import MLP_NORM, in_block
from interventions.spaces.features.dictionary import TRANSCODER_INPUTS
from interventions.spaces.graphs import transcoders
from interventions.spaces.graphs.transcoders import Output, Transcoder, of_dictionaries

Weights = dict[str, Tensor]  # a reader takes out those that it uses

CONFIG = "config.yaml"
_FILES = "*.yaml", "*.json", "*.safetensors", "*.npz"
_NUMBERED = "layer_", "W_enc_", "params_layer_"  # how the file of each layer is named
_OUTPUT_HOOKS = "hook_mlp_out", "mlp.hook_out"
_TIED = "per_source_tied", "secondary_target_tied"


class Transcoders(transcoders.Transcoders):
    """Per-layer or cross-layer transcoders for a model's MLPs, to give to `attribution_graph`. `load` opens them."""

    @classmethod
    def load(cls, source: PathLike, *, reads: str | None = None, revision: str | None = None) -> Self:
        """Open a whole set.

        Args:
            source: A folder, or its place on the hub such as `"mwhanna/gemma-scope-transcoders"`. It has
                circuit-tracer's `config.yaml`, or a file for each layer, or a folder for each layer as sparsify,
                clt-training, SAELens and Gemma Scope write them. A `config.yaml` of another name can be given itself.
            reads: What they read, if the files do not say or are wrong: the `"mlp_input"` after the norm, that norm's
                `"normalised"` value before its gain, or the `"stream"` before the norm.
            revision: The branch or commit on the hub.
        """
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"Expected a folder or a name on the hub, not a {type(source).__name__}.")
        if reads is not None:
            check_choice("reads", reads, TRANSCODER_INPUTS)
        path = Path(source).expanduser()
        if not path.exists():
            path = downloaded(source, revision, _FILES)
        folder, config = (path.parent, path) if path.is_file() else (path, path / CONFIG)
        with errors_in(source):
            settings = _config(config) if config.is_file() else {}
            if paths := _layer_files(folder, settings):
                found = _from_files(paths, settings, reads)
            elif modules := sorted(each.parent for each in folder.glob(f"*/{formats.SPARSIFY}")):
                found = _from_sparsify(modules, reads)
            elif any(next(folder.rglob(name), None) for name in formats.WEIGHT_FILES):
                found = of_dictionaries(Dictionary.load_all(folder, reads=reads))
            else:
                raise FileNotFoundError(
                    f"{source} holds no transcoders. Give a folder with {CONFIG}, with layer_0.safetensors or "
                    "W_enc_0.safetensors and so on, or with a folder for each layer."
                )
        return cls(**vars(found))


def _config(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path)) if path.suffix in (".yaml", ".yml") else None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid YAML ({error!s:.100}). Download it again.") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path.name} does not hold the settings of transcoders. Give their folder or its {CONFIG}.")
    check_choice("model_kind", settings.get("model_kind"), ("transcoder_set", "cross_layer_transcoder"))
    check_choice("feature_input_hook", settings.get("feature_input_hook"), formats.TRANSCODER_HOOKS)
    check_choice("feature_output_hook", settings.get("feature_output_hook"), _OUTPUT_HOOKS)
    check_choice("activation", settings.get("activation") or "relu", ("relu", "jump_relu", "topk"))
    return settings


def _layer_files(folder: Path, settings: Mapping[str, Any]) -> list[Path]:
    """The file of each layer, from layer 0 on."""
    if (listed := settings.get("transcoders")) is not None:
        if not isinstance(listed, list) or not listed or not all(isinstance(each, str) for each in listed):
            raise ValueError(
                "transcoders in its settings must be a list with a path or an hf:// address for each layer."
            )
        return [_fetched(each) if each.startswith("hf://") else folder / Path(each).expanduser() for each in listed]
    for prefix in _NUMBERED:
        count = sum(bool(re.fullmatch(rf"{prefix}[0-9]+\.safetensors", each.name)) for each in folder.iterdir())
        if count:
            return [folder / f"{prefix}{layer}.safetensors" for layer in range(count)]
    return []


def _fetched(address: str) -> Path:
    """The file at `hf://owner/repository/path?revision=main`."""
    parts = urlsplit(address)
    place, _, name = f"{parts.netloc}{parts.path}".rpartition("/")
    return downloaded(place, parse_qs(parts.query).get("revision", [None])[0], [name]) / name


def _mapped(path: Path) -> Weights:
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. Copy or download the whole set of transcoders.")
    return formats.tensors(path)


def _from_files(paths: Sequence[Path], settings: Mapping[str, Any], reads: str | None) -> transcoders.Transcoders:
    is_unclear = reads is None and settings.get("feature_input_hook") == "ln2.hook_normalized"
    reads = reads or formats.TRANSCODER_HOOKS.get(settings.get("feature_input_hook", ""))
    layers = {}
    for layer, path in enumerate(paths):
        weights = _mapped(path)
        if f"W_enc_{layer}" in weights:
            weights |= _mapped(path.with_name(f"W_dec_{layer}.safetensors"))
        with errors_in(path.name), formats.using_up(weights):
            if f"W_enc_{layer}" in weights:
                found = _cross_layer(weights, layer, len(paths))
            else:
                found = _gemma_scope(weights, layer, path) if "threshold" in weights else _per_layer(weights)
            if settings.get("activation") == "topk":  # circuit-tracer keeps the k largest, even if they are negative
                found = replace(found, k=settings["k"], threshold=-torch.inf)
            layers[layer] = _checked(replace(found, reads=reads or found.reads))
    return transcoders.Transcoders(layers, settings.get("feature_output_hook") == "mlp.hook_out", is_unclear)


def _per_layer(weights: Weights) -> Transcoder:
    """circuit-tracer's. The file does not say what it reads."""
    skip = weights.pop("W_skip", None)
    output = Output(weights.pop("W_dec"), weights.pop("b_dec"), skip)
    threshold = weights.pop("activation_function.threshold", 0.0)
    return Transcoder(weights.pop("W_enc"), weights.pop("b_enc"), (output,), "", threshold)


def _cross_layer(weights: Weights, layer: int, layers: int) -> Transcoder:
    """circuit-tracer's. A layer's decoder has a slice for its own MLP and for each later one."""
    decoders = weights.pop(f"W_dec_{layer}")
    if decoders.ndim != 3 or decoders.shape[1] != layers - layer:
        raise ValueError(
            f"its decoder has shape {tuple(decoders.shape)}, but it must write to {layers - layer} layers, since there "
            f"are files for {layers}. Copy or download the whole set."
        )
    own, *later = decoders.unbind(1)
    outputs = Output(own, weights.pop(f"b_dec_{layer}")), *map(Output, later)
    encoder, bias = weights.pop(f"W_enc_{layer}"), weights.pop(f"b_enc_{layer}")
    return Transcoder(encoder, bias, outputs, "stream", weights.pop(f"threshold_{layer}", 0.0))


def _gemma_scope(weights: Weights, layer: int, path: Path) -> Transcoder:
    """Both releases. In the second's cross-layer form, a decoder has a slice for every layer, earlier ones too."""
    for name in list(weights):
        weights[name.lower()] = weights.pop(name)
    decoders, skip = weights.pop("w_dec"), weights.pop("affine_skip_connection", None)
    own, *later = decoders[:, layer:].unbind(1) if decoders.ndim == 3 else [decoders]
    outputs = Output(own, weights.pop("b_dec"), None if skip is None else skip.T), *map(Output, later)
    reads = "normalised" if path.suffix == ".npz" else "mlp_input"
    return Transcoder(weights.pop("w_enc").T, weights.pop("b_enc"), outputs, reads, weights.pop("threshold"))


def _from_sparsify(modules: Sequence[Path], reads: str | None) -> transcoders.Transcoders:
    """A folder for each MLP, named by its module. clt-training is sparsify with a decoder for each later MLP."""
    training = modules[0].parent / "config.json"
    if reads is None and training.is_file() and formats.settings(training).get("hookpoints_in"):
        raise ValueError("they were trained to read other modules than they predict. Say what they read, with reads=.")
    layers: dict[int, Transcoder] = {}
    scales, divided = {}, set()
    for module in modules:
        layer, inner = in_block(module.name) or (0, "")
        if inner != "mlp" or layer in layers:
            hint = " One of a norm after the MLP can be opened with Dictionary.load." * (inner == MLP_NORM)
            raise ValueError(
                f"its folders must be named for one MLP each, as layers.3.mlp is, not {module.name}.{hint}"
            )
        config, weights = formats.settings(module / formats.CONFIG), _mapped(module / formats.SPARSIFY)
        with errors_in(module.name), formats.using_up(weights):
            found, scales[layer] = _sparsify(weights, config)
            layers[layer] = _checked(replace(found, reads=reads or found.reads))
        divided |= {layer} if config.get("divide_cross_layer") else set()

    def scale(layer: int, written: int) -> float:
        """All that is written to an MLP is brought back to its size by that layer's own factor."""
        if written not in layers:
            raise ValueError(f"layer {layer} writes to layer {written}, which has no folder. Copy the whole set.")
        earlier = sum(other < written < other + len(each.outputs) for other, each in layers.items())
        return scales[written] / (earlier if written in divided and layer < written else 1)

    for layer, each in layers.items():
        outputs = [
            _scaled(output, scale(layer, layer + later), each.factor) for later, output in enumerate(each.outputs)
        ]
        layers[layer] = replace(each, outputs=tuple(outputs))
    return transcoders.Transcoders(dict(sorted(layers.items())), before_norm=True)


def _sparsify(weights: Weights, config: Mapping[str, Any]) -> tuple[Transcoder, float]:
    """The transcoder, and the factor on its layer's output. Its skip connections still lack the factor on its input."""
    if config.get("transcode") is not True:
        raise ValueError("it is a sparse autoencoder, and no transcoder. Open it with Dictionary.load.")
    check_choice("activation", config.get("activation", "topk"), ("topk", "groupmax"))
    if config.get("coalesce_topk", "none") != "none" or any(config.get(name) for name in _TIED):
        raise ValueError(
            "its layers share decoders, as per_source_tied, secondary_target_tied and coalesce_topk make them, and we "
            "cannot read that. Use transcoders that were trained without those."
        )
    count, outputs = config.get("n_targets") or 0, []
    for target in range(max(count, 1)):
        ending = f"s.{target}" if count else ""
        skip = weights.pop(f"W_skip{ending}") if config.get("skip_connection") else None
        shift = weights.pop(f"post_enc{ending}", None)
        gain = weights.pop(f"post_enc_scale{ending}") if config.get("post_encoder_scale") else None
        outputs.append(Output(weights.pop(f"W_dec{ending}"), weights.pop(f"b_dec{ending}"), skip, shift, gain))
    for name in "W_dec", "b_dec", "W_skip":  # second names of the first target's weights
        weights.pop(name, None)

    encoder, factor, scale = weights.pop("encoder.weight"), 1.0, 1.0
    if config.get("normalize_io"):
        root = encoder.shape[1] ** 0.5
        factor, scale = root / float(weights.pop("in_norm").clamp(min=1e-30)), float(weights.pop("out_norm")) / root
    check_count("k", config["k"])
    kept = {"k": config["k"], "grouped": config.get("activation") == "groupmax"}
    return Transcoder(encoder, weights.pop("encoder.bias"), tuple(outputs), "mlp_input", **kept, factor=factor), scale


def _scaled(output: Output, scale: float, input_factor: float) -> Output:
    if scale == input_factor == 1:
        return output
    gain = torch.ones(len(output.decoder), device="cpu") if output.gain is None else output.gain.float()
    offset = None if output.offset is None else output.offset.float() * scale
    skip = None if output.skip is None else output.skip.float() * (scale * input_factor)
    return replace(output, gain=gain * scale, offset=offset, skip=skip)


def _checked(transcoder: Transcoder) -> Transcoder:
    """Raise unless the weights fit together. The large matrices are not read, so `attribution_graph` looks for NaN."""
    if not transcoder.reads:
        raise ValueError(f"there is no {CONFIG} to say what it reads. Give reads=, as one of {TRANSCODER_INPUTS}.")
    if transcoder.encoder.ndim != 2 or not transcoder.encoder.numel():
        raise ValueError(
            f"its encoder has shape {tuple(transcoder.encoder.shape)}, and is no matrix. Download it again."
        )
    count, width = transcoder.encoder.shape
    sizes = {"decoder": (count, width), "offset": (width,), "skip": (width, width)}
    for part in transcoder, *transcoder.outputs:
        for name, weight in vars(part).items():
            if not isinstance(weight, Tensor) or name == "encoder":
                continue
            if weight.shape != sizes.get(name, (count,)):
                raise ValueError(
                    f"its {name} has shape {tuple(weight.shape)}, but {count:,} features of width {width} need "
                    f"{sizes.get(name, (count,))}. Use the files of one set of transcoders."
                )
            if not weight.is_floating_point() or (weight.ndim == 1 and weight.isnan().any()):
                raise ValueError(f"its {name} holds NaN or whole numbers. Use a checkpoint that has sound weights.")
    if transcoder.k is not None:
        check_count("k", transcoder.k, count)
        if transcoder.grouped and count % transcoder.k:
            raise ValueError(f"{count:,} features do not make k={transcoder.k} equal groups. Check k.")
    return transcoder
