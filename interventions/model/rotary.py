"""Keep a prompt's result independent of its batch where the rotary embedding depends on length.

LongRoPE and dynamic scaling choose their frequencies by the longest prompt in the batch. We give each row the
frequencies that it would get alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def scaled_by_length(model: nn.Module) -> list[nn.Module]:
    """The rotary embeddings of a Hugging Face model whose frequencies depend on the prompt's length."""
    found = []
    for module in model.modules():
        kinds = vars(module).get("rope_type", "")  # a name, or one for each type of layer
        if any(
            "dynamic" in kind or kind == "longrope" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds])
        ):
            found.append(module)
    return found


@contextmanager
def each_row_alone(modules: Sequence[nn.Module], real: Bool[Tensor, "row pos"]) -> Iterator[None]:
    """Make these rotary embeddings treat each row of a right-padded batch as if it were alone."""

    def by_row(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        named = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
        positions = named.pop("position_ids")
        lengths, which = real.sum(1).to(positions.device).unique(return_inverse=True)
        module.forward(**named, position_ids=positions * 0)  # dynamic scaling remembers the longest prompt until this
        tables = [module.forward(**named, position_ids=positions.clamp(max=length - 1)) for length in lengths]
        return tree_map(lambda *each: torch.stack([table[0] for table in each])[which], *tables)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(by_row, with_kwargs=True))
        yield
