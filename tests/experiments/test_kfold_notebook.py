"""`notebooks/kfold.ipynb` runs as it stands."""

import pytest
from kernels import code_cells


@pytest.mark.slow
def test_kfold(nb):
    cells = [nb.run(source) for source, _ in code_cells("kfold.ipynb")]
    assert not any(cell.stderr for cell in cells) and "10 done, 0 failed" in cells[1].pages[-1]
    assert nb.value("bool(out_of_fold.ne(0).all())") and min(nb.value("accuracy, test_accuracy")) > 0.94
