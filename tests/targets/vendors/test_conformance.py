import pytest

from tailrace.conformance.targets import TargetConformance
from tests.targets.lost_replies import LostReplies


@pytest.mark.heavy
class TestSimulated(TargetConformance, LostReplies):
    """`driver` is in conftest.py."""
