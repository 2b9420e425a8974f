import pytest

import circuits
from circuits.cli import main
from tests.support import families

pytestmark = pytest.mark.both_versions


def test_a_plain_model_has_everything(toy, family):
    found = circuits.support(toy(family))
    assert (found.engine, found.edges, found.why_not, found.layers) == ("fused", True, {}, {})
    assert found.to_frame().works.all()


@pytest.mark.filterwarnings("ignore:The fused engine cannot run")
@pytest.mark.parametrize(
    ("kind", "engine", "lacks"),
    [("mixtral", "fused", {"neurons"}), ("minimax", "fused", {"edges", "neurons"}), ("bloom", "hooks", {"fused"})],
)
def test_what_support_says_is_what_the_methods_do(tmp_path, kind, engine, lacks):
    model = circuits.load(families.save(kind, tmp_path), device="cpu")
    found = circuits.support(model)
    assert (found.engine, set(found.why_not), found.edges) == (engine, lacks, "edges" not in lacks)
    for over in found.sites:
        assert circuits.attribute(model, families.TASK, over).engine == engine
    for over in lacks - {"fused"}:
        with pytest.raises(ValueError) as refusal:
            circuits.attribute(model, families.TASK, over)
        assert str(refusal.value) == found.why_not[over]


def test_it_knows_of_encoders_and_of_carried_hooks(toy, model):
    assert (circuits.support(toy("bert")).engine, circuits.support(toy("bert")).edges) == ("fused", True)
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", lambda x, hook: x.tanh())]):
        assert "rewrites the activation" in circuits.support(model).why_not["edges"]


def test_the_command_prints_it(tmp_path, capsys):
    main(["check", "--model", str(families.save("minimax", tmp_path))])
    printed = capsys.readouterr().out
    assert "runs on the fused engine" in printed and "Only in layers 0." in printed and "not the sum" in printed
