"""`circuits check`: say which engine and which sites a model gets."""

from typing import Any

import circuits
from circuits.cli import inputs


def run(given: dict[str, Any]) -> None:
    print(circuits.support(inputs.load_model(given)))
