"""The tests' random values, which do not depend on what was collected or run before."""

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
_START = RANDOM.bit_generator.state


def _rewind():
    RANDOM.bit_generator.state = _START


def pytest_collectstart():
    """A module may draw as it is imported."""
    _rewind()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _rewind()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """A shared fixture draws only for the first test that uses it."""
    _rewind()
