import pytest

from tailrace.conformance.targets import TargetConformance


@pytest.mark.heavy
class TestSimulated(TargetConformance):
    """`driver` is in conftest.py."""
