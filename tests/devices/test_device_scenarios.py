"""Whole notebooks on the accelerator."""

import pathlib

import pytest
import scenarios

pytestmark = pytest.mark.gpu(count=2)


@scenarios.each_in(pathlib.Path(__file__).with_name("scenarios"), keep_copies_nothing=pytest.mark.gpu(simulated=True))
def test_scenario(nb, path):
    scenarios.run(nb, path)
