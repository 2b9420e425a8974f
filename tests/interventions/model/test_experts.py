import torch
import transformers

import circuits
from tests.support import families


def test_a_toy_whose_experts_are_too_narrow_for_torchs_kernel_loads(tmp_path):
    folder, tokens = families.save("gpt_oss", tmp_path), torch.tensor(families.TASK.clean[:1])
    model = circuits.load(folder, device="cpu", dtype=torch.bfloat16)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, experts_implementation="eager", attn_implementation="eager"
    )
    with torch.no_grad():
        assert families.error(model(tokens), plain(tokens).logits) < 0.02
    assert circuits.patch(model, families.TASK, "mlps").values.abs().min() > 0
