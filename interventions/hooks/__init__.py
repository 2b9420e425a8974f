"""Hook functions. Each returns a list of ordinary TransformerLens `(name, function)` pairs.

They add up with `+`, mix with your own, and work in `run_with_hooks`, `model.hooks` and generation:

    recorder = hooks.record(model, "heads")
    model.run_with_hooks(corrupt, fwd_hooks=recorder)
    fwd = hooks.ablate(model, ["a9.h9", "m3"]) + hooks.patch(model, ["a10.h7"], recorder.result)
    model.run_with_hooks(clean, fwd_hooks=fwd)

`positions` is `"all"`, `"last"`, one or several indices (negative from the end), a slot as in `"subject"` or
`"subject[-1]"`, or a boolean `[batch, pos]` mask. Indices count the real tokens of each prompt, whichever side it is
padded on. Slots are those of the task that a method runs, or of ids from `circuits.tokenize`. A mask that could be
padded on either side needs its `attention_mask=`.
"""

from interventions.engines.likelihood import Silence
from interventions.hooks.attention_sinks import SinkMeter, SinkSums, drain, sinks
from interventions.hooks.concrete import HardConcrete
from interventions.hooks.gating import ablate, gate, patch, silence
from interventions.hooks.knockouts import knockout
from interventions.hooks.recipes import described
from interventions.hooks.recording import Cache, Recorder, record
from interventions.hooks.steering import interchange, project_out, steer
from interventions.hooks.targets import TargetMeter, attention_targets

__all__ = [
    "Cache",
    "HardConcrete",
    "Recorder",
    "Silence",
    "SinkMeter",
    "SinkSums",
    "TargetMeter",
    "ablate",
    "attention_targets",
    "described",
    "drain",
    "gate",
    "interchange",
    "knockout",
    "patch",
    "project_out",
    "record",
    "silence",
    "sinks",
    "steer",
]
