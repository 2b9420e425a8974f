"""Every back end gives torch's product, and no copy of a weight outlives an edit."""

import gc

import pytest
import torch

from interventions.tensors import products
from interventions.tensors.layers import Half, Linear, gelu
from interventions.tensors.widening import widened
from tests.support.oracle import close


@pytest.fixture(autouse=True)
def without_copies():
    products.drop_copies()
    torch.manual_seed(0)
    yield
    products.drop_copies()


def layer(dtype=torch.float32, by_output=True):
    weight = torch.randn(448, 320).T if by_output else torch.randn(320, 448)
    return (weight / 18).to(dtype), torch.randn(448).to(dtype)


@pytest.fixture
def packing(monkeypatch):
    if "packed" not in products.back_ends(torch.float32):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setenv("CIRCUITS_PRODUCTS", "packed")


@pytest.mark.parametrize("name", ["", *products.BACK_ENDS])
def test_products_and_gradients_equal_those_in_float64(monkeypatch, name):
    monkeypatch.setenv("CIRCUITS_PRODUCTS", name)
    monkeypatch.setattr(products, "_LARGE", 200_000)
    cases = [
        (0, torch.float32, True),
        (1, torch.float16, False),
        (37, torch.float32, False),
        (530, torch.bfloat16, True),
    ]
    for rows, dtype, by_output in [*cases, (48, torch.float32, True)]:
        weight, bias = layer(dtype, by_output)
        for weight, bias in (weight, bias), (weight.repeat(1, 2), None):  # noqa: B020 - the second is too large to copy
            x, towards = torch.randn(rows, 1, 320, requires_grad=True), torch.randn(rows, 1, weight.shape[1])
            linear = Linear(weight, bias, reused=True)
            expected = x.double() @ weight.double() + (0 if bias is None else bias.double())
            found = linear(x).mul_(1)  # a model may edit it in place
            torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=1e-5)
            ours, theirs = (torch.autograd.grad(y, x, towards.to(y))[0] for y in (found, expected))
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)
            with torch.no_grad():
                torch.testing.assert_close(linear(x, torch.empty(rows, weight.shape[1])), found, atol=1e-5, rtol=1e-5)


def test_a_packed_weight_follows_every_kind_of_edit(packing):
    weight, x = torch.nn.Parameter(layer()[0]), torch.randn(20, 320)
    optimiser = torch.optim.Adam([weight], 0.1, fused=True)

    def train():
        (x @ weight).sum().backward()
        optimiser.step()

    def swap_two_rows():
        weight.data[[0, 1]] = weight.data[[1, 0]]

    for edit in train, swap_two_rows, lambda: weight.data[3, 5].add_(1), lambda: setattr(weight, "data", layer()[0]):
        Linear(weight.detach(), reused=True)(x)
        edit()
        close(Linear(weight.detach(), reused=True)(x), x @ weight.detach())
        assert products.copied_bytes() == weight.nbytes

    in_use = Linear(weight.detach(), reused=True)
    in_use(x)
    weight.detach().neg_()
    close(in_use(x), x @ weight.detach())


def test_copies_are_made_once_keep_to_the_budget_and_go_with_their_weights(packing, monkeypatch):
    weights, x, made, pack = [layer()[0] for _ in range(3)], torch.randn(20, 320), [], products._packed
    monkeypatch.setenv("CIRCUITS_MEMORY", str(2.5 * weights[0].nbytes / 2**30))
    monkeypatch.setattr(products, "_packed", lambda weight: made.append(1) or pack(weight))
    for index in 0, 1, 2, 0, 1, 2:
        close(Linear(weights[index], reused=True)(x), x @ weights[index])
    assert len(made) == 2
    del weights
    gc.collect()
    assert products.copied_bytes() == 0


def test_onednn_sees_few_shapes(packing, capfd):
    linear = Linear(*layer(), reused=True)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for rows in range(500, 560):
            linear(torch.ones(rows, 320))
    shapes = {line.split(",")[-2] for line in capfd.readouterr().out.splitlines() if "exec,cpu,inner_product" in line}
    assert 1 < len(shapes) <= 5


def test_without_onednn_torch_runs(packing, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    (weight, bias), x = layer(), torch.randn(20, 320)
    assert torch.equal(Linear(weight, bias, reused=True)(x), torch.addmm(bias, x, weight))
    assert products.copied_bytes() == 0


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("CIRCUITS_PRODUCTS", "mkl")
    with pytest.raises(ValueError, match="one of torch, onednn"):
        Linear(*layer())(torch.ones(2, 320))


def test_a_product_of_differences_rounds_only_the_change():
    linear, x = Linear(*layer()), torch.randn(4, 320) * 100
    moved = x + torch.randn(2, 4, 320) / 10
    change = (moved - x).double() @ linear.weight.double()
    ours = linear.near(moved, (x, linear(x)), Half(torch.bfloat16)) - linear(x)
    plain = linear(moved.bfloat16()).float() - linear(x.bfloat16()).float()
    assert (ours - change).norm() < 0.01 * change.norm() < 0.01 * (plain - change).norm()


@pytest.mark.parametrize("shape", [(1, 1, 6), (3, 5), (4, 1, 6)])
def test_our_gelu_is_torchs(shape):
    x = torch.randn(shape)
    close(gelu(x), torch.nn.functional.gelu(x))


def test_widening_keeps_the_weights_and_what_is_written_to_them():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 4)).bfloat16()
    tokens, kept = torch.arange(5), torch.zeros(2, 4, dtype=torch.bfloat16)
    with widened():
        found = model(tokens).to(model[2].weight.dtype)
        kept[0] = found[0]
        kept[1].copy_(found[1])
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert torch.equal(kept, found[:2].bfloat16())
    close(found, model.float()(tokens), 1e-6)
