"""`notebooks/kfold.ipynb` runs as it stands."""

import nbformat
import pytest
from kernels import ROOT


@pytest.mark.slow
def test_kfold(nb):
    notebook = nbformat.read(ROOT / "notebooks" / "kfold.ipynb", as_version=4)
    cells = [nb.run(cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.stderr for cell in cells) and "10 done, 0 failed" in cells[1].pages[-1]
    assert nb.value("bool(out_of_fold.ne(0).all())") and min(nb.value("accuracy, test_accuracy")) > 0.94
