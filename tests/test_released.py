"""Programs that were written against the first release keep working."""

import json
import pkgutil
from pathlib import Path

import pytest

from circuits.cli.arguments import parser
from tests.support import surface

RELEASED = json.loads((Path(__file__).with_name("fixtures") / "released.json").read_text())
# None still means float32 for a name or a folder. It lets a model that is already loaded keep its own type.
CHANGED_DEFAULTS = {"circuits:load": {"*dtype=torch.float32": "*dtype=None"}}


@pytest.mark.parametrize("module", surface.MODULES)
def test_every_name_and_signature_is_kept(module):
    for path, before in RELEASED.items():
        if path.startswith(f"{module}:"):
            value = pkgutil.resolve_name(path)
            if before is not None:
                before, now = [CHANGED_DEFAULTS.get(path, {}).get(p, p) for p in before], surface.parameters(value)
                by_position = [parameter for parameter in before if parameter[0] != "*"]
                assert now[: len(by_position)] == by_position, path
                assert set(before) <= set(now), path
                assert all("=" in parameter for parameter in set(now) - set(before)), path


def test_every_flag_is_kept():
    now = surface.flags(parser())
    for command, before in RELEASED.items():
        if ":" not in command:
            assert set(before) <= set(now[command]), command


@pytest.mark.parametrize("path", ["circuits.training.loop:Recipe", "circuits.studies.bias.discovery:Search"])
def test_the_types_that_public_settings_need_are_where_they_were(path):
    assert isinstance(pkgutil.resolve_name(path), type)
