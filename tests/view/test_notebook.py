from pathlib import Path

import nbclient
import nbformat

NOTEBOOK = Path(__file__).parents[2] / "examples/loss_spike.ipynb"


def test_the_notebook_finds_the_planted_fault(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, 4)
    bar = "from statetree import progress\nprogress.DELAY = 0\nst.stats(checkpoint);"
    notebook.cells.append(nbformat.v4.new_code_cell(bar))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=240)
    *_, verdict, with_bar = notebook.cells
    found = "The fault is in model/blocks.4.up.weight, and began after step 100.\n"
    assert [output.text for output in verdict.outputs] == [found]
    assert "Measuring" in with_bar.outputs[0].text and with_bar.outputs[0].name == "stdout"
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("image/png" in data for data in shown) == 4
    assert any("blocks.{0-5}" in data.get("text/html", "") for data in shown)
