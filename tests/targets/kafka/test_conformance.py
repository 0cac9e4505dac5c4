import pytest

from tailrace.conformance.targets import Rig, TargetConformance
from tailrace.model.destination import Mode

pytestmark = pytest.mark.heavy


class TestKafka(TargetConformance):
    @pytest.fixture
    def rig(self, request, driver, cleanup):
        parameters = getattr(getattr(request.node, "callspec", None), "params", {})
        if parameters.get("mode", Mode.CHANGES) is not Mode.CHANGES:
            pytest.skip("Kafka has only changes mode.")  # Known without the cost of opening it.
        return Rig(driver, cleanup)

    def test_nothing_shows_before_the_commit_or_after_an_abort(self, rig):
        read = rig.driver.read

        def read_beside_the_open_transaction(table, columns):
            rig.driver.patience = None if rig.checkpoint.cycle_id else 0.5
            return read(table, columns)

        rig.driver.read = read_beside_the_open_transaction
        super().test_nothing_shows_before_the_commit_or_after_an_abort(rig)
