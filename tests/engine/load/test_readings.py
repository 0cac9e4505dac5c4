"""A load's readings of the source end as soon as nobody reads them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

from tailrace.engine.load.readings import Readings
from tailrace.model.position import Position


def test_an_old_reading_ends_while_the_source_keeps_a_newer_one_waiting():
    asked = threading.Event()
    answered = threading.Event()

    def slow_reading(after, wanted):
        asked.set()
        answered.wait()
        return Mock(position=after)

    context = Mock()
    context.source.head.side_effect = [Position("1"), Position("2")]
    readings = Readings(context, False, lambda: True)
    with readings.lend() as old:
        readings.borrow_again(old)
    context.source.reading_for_load = slow_reading

    def renew():
        with readings.lend("2") as new:
            return new

    with ThreadPoolExecutor(2) as pool:
        renewed = pool.submit(renew)
        try:
            assert asked.wait(30)
            old.snapshot.close.assert_not_called()
            pool.submit(readings.give_back, old).result(30)
            old.snapshot.close.assert_called_once()
        finally:
            answered.set()
    assert renewed.result().after == "2"
