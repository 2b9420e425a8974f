"""The fields that say how a result was made."""

import time
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from circuits.results.base import unmeasured
from interventions.adapter import Model, name_of


def provenance(method: str, model: Model, began: float, **settings: object) -> dict[str, Any]:
    """The fields of a result on whole texts, less those of its task. `began` is from `time.perf_counter`."""
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}
    timing = {"versions": versions(), "seconds": round(time.perf_counter() - began, 3)}
    return unmeasured(method, name_of(model), **plain) | timing


def versions() -> dict[str, str]:
    return {package: _version(package) for package in ("lens-circuits", "transformer-lens", "transformers", "torch")}


@cache
def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
