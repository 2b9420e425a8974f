"""Run the notebooks. `make notebooks` does so at full size, and saves their outputs with a picture of each figure."""

import base64
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import plotly.graph_objects as go
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
PLOTLY = "application/vnd.plotly.v1+json"


def executed(path, folder, small=False, manager=None):
    """The notebook after a run in `folder`. With `small`, the line in its metadata replaces the cell of parameters."""
    notebook = nbformat.read(path, 4)
    shutil.copy(FOLDER / "sentences.csv", folder)
    for cell in notebook.cells:
        if small and "parameters" in cell.metadata.get("tags", ()):
            cell.source = notebook.metadata.small
    setup = f"%reset -f\n%cd {folder}\nimport plotly.io\nplotly.io.renderers.default = 'plotly_mimetype'"
    if small:  # notebooks that share a kernel then share their models
        setup += "\nimport circuits, functools\ncircuits.load = functools.cache(circuits.load)"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    NotebookClient(notebook, manager, timeout=1800, record_timing=False).execute()
    del notebook.cells[0]
    return notebook


def refresh(path):
    import circuits

    with tempfile.TemporaryDirectory() as folder:
        notebook = executed(path, folder)
        for number, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]  # progress bars
            for counted in [cell, *(output for output in cell.outputs if "execution_count" in output)]:
                counted.execution_count = number
            for data in (output.data for output in cell.outputs if PLOTLY in output.get("data", ())):
                picture = circuits.save_figure(
                    go.Figure(data[PLOTLY]), f"{folder}/figure.png", width=900, scale=1, overwrite=True
                )
                data["image/png"] = base64.b64encode(picture.read_bytes()).decode()
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        began = time.monotonic()
        refresh(path)
        print(f"{path.name}: {time.monotonic() - began:.0f} s", flush=True)
