import pytest
import torch

from interventions import hooks
from interventions.hooks.concrete import shift_for
from tests.support import toys
from tests.support.oracle import close


def test_draws_are_above_zero_as_often_as_stated(model):
    mask = hooks.HardConcrete(model, init=torch.linspace(-3, 3, 12))
    draws = mask(20_000, torch.Generator().manual_seed(0)).detach()
    close((draws > 0).double().mean(0), mask.probabilities().detach(), 0.01)
    assert (draws == 0).any() and (draws == 1).any() and [name for name, _ in mask.named_parameters()] == ["logits"]
    assert mask.eval()().tolist() == [0] * 6 + [1] * 6


def test_the_shift_meets_its_total_and_has_the_implicit_gradient():
    logits = torch.linspace(-4, 2, 9, dtype=torch.float64, requires_grad=True)
    close((logits + shift_for(logits, 2.5)).sigmoid().sum().detach(), 2.5, 1e-6)
    assert torch.autograd.gradcheck(lambda x: shift_for(x, 2.5), logits, eps=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("over", "batch", "known"),
    [("nodes", 16, toys.KNOWN_NODES), pytest.param("edges", None, toys.KNOWN_EDGES, marks=pytest.mark.slow)],
)
def test_a_loss_of_the_users_finds_the_known_circuit(folder, oracle, over, batch, known):
    model, task = toys.bridge(folder("known"), False).requires_grad_(False), toys.known_task()[:16]
    clean, corrupt = (torch.tensor(list(map(oracle("known").tokens, texts))) for texts in (task.clean, task.corrupt))
    source, target = hooks.record(model, ["input", "nodes"]), model(clean)[:, -1]
    model.run_with_hooks(corrupt, fwd_hooks=source)
    mask, generator = hooks.HardConcrete(model, over), torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam(mask.parameters(), lr=0.3)
    for _ in range(60):
        logits = model.run_with_hooks(clean, fwd_hooks=mask.hooks(source.result, batch=batch, generator=generator))
        optimiser.zero_grad()
        ((logits[:, -1] - target).square().mean() + 0.02 * mask.expected_l0()).backward()
        optimiser.step()
    assert set(mask.top(len(known))) == known and mask.eval()().sum() == len(known)
