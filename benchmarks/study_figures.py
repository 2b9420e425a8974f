"""The figure on each study's page, from the folders that `circuits study NAME --preset reported` wrote.

It looks for them in `out/reported/NAME`, and draws those that are there.
"""

from pathlib import Path

import circuits
from benchmarks.timing import OUT
from circuits.studies import claims


def figure(name, result):
    if name == "reserve":  # its paper has curves, and no numbers
        return result.plot(geometric=True)
    return claims.section(result.settings["claims"]).figures[0]


if __name__ == "__main__":
    for path in sorted(Path("out/reported").glob("*/results.json")):
        name = path.parent.name
        print(circuits.save_figure(figure(name, circuits.read(path)), OUT / f"{name}.png", width=860, overwrite=True))
