import numpy as np
import pytest
import torch
import transformers

from circuits.tasks.texts import summed_loss
from circuits.tuning.finetuning import Packer
from interventions.engines.likelihood import Passage
from interventions.tensors.memory import Budget
from tests.support import families

BUDGET = Budget(torch.device("cpu"))


def passages(seed, count, longest):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, longest, count)
    return [Passage(tuple(rng.integers(0, 40, n).tolist()), int(rng.integers(1, n))) for n in lengths]


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2", "bloom", "gpt_neo", "lfm2"])
def test_the_loss_is_that_of_each_text_alone(kind, tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(families.save(kind, tmp_path))
    packer, texts = Packer(module, 24, BUDGET), passages(0, 9, 14)
    if kind in ("gpt2", "mistral", "bloom"):
        assert packer.packs == (kind != "bloom")
    expected = 0
    for tokens, first in texts:
        logs = module(torch.tensor([tokens])).logits[0].log_softmax(-1)
        expected -= sum(logs[pos - 1, tokens[pos]] for pos in range(first, len(tokens)))
    found = sum(summed_loss(*packer.run(rows)) for rows in packer.parts(texts))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_every_text_is_packed_once_with_little_padding(seed, folder):
    packer = Packer(transformers.AutoModelForCausalLM.from_pretrained(folder("gpt2")), 1024, BUDGET)
    texts = passages(seed, 32, 130)
    parts = list(packer.parts(texts))
    assert sorted(text for rows in parts for row in rows for text in row) == sorted(texts)
    sizes = [len(rows) * max(sum(len(text.tokens) - 1 for text in row) for row in rows) for rows in parts]
    assert max(sizes) <= 400
    assert sum(sizes) < 1.05 * sum(len(text.tokens) - 1 for text in texts)
