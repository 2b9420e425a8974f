"""A model with an adapter, and the oracle of the same model with that merged."""

import copy

import peft
import torch

from tests.support.families import FamilyOracle


def adapted(module, **options):
    """With a random LoRA on every linear layer. A new one would change nothing."""
    settings = peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear", init_lora_weights=False, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(module, settings).eval()


def merged(tuned):
    return FamilyOracle(copy.deepcopy(tuned).merge_and_unload().requires_grad_(False))
