"""A first load of 200 small tables and a change to each, over a link that takes 50 ms each way."""

from benchmarks.race import RATIO
from benchmarks.subscription import Subscription
from benchmarks.suite.many_tables import CHANGE, CREATE
from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal
from tests.harness.waiting import wait_until
from tests.servers.proxy import Proxy

DELAY = 0.05


class Distant:
    """A database at the other end of a link of its own."""

    def __init__(self, bench, database):
        self.link = bench.enter_context(Proxy(database.server.port))
        self.link.delay = DELAY
        self.url = database.url_with(port=self.link.port)


def run(bench):
    count = bench.scaled(200, at_least=10)
    source = bench.source_server.create_database()
    source.script("".join(CREATE.format(number) for number in range(count)))
    copies = [bench.postgres_target() for _ in range(3)]
    subscribed_source = Distant(bench, source)
    subscription = Subscription(source, copies[0], subscribed_source.url)
    distant_source = Distant(bench, source)
    distant_target = Distant(bench, copies[2])
    tasks = {
        "Tailrace beside the target": (bench.task(distant_source, copies[1]), distant_source.link),
        "Tailrace beside the source": (bench.task(source, distant_target), distant_target.link),
    }

    def counted(link, work, *arguments):
        before = link.round_trips
        return work(*arguments) | {"round_trips": link.round_trips - before}

    def heat(step, *native_work):
        bench.settle(source, *copies)
        native = counted(subscribed_source.link, *native_work)
        subscription.stop()
        bench.record(f"{step}: PostgreSQL's subscription", **native)
        for label, (task, link) in tasks.items():
            usage = counted(link, measure_catch_up, task)
            bench.record(f"{step}: {label}", **usage, **{RATIO: native["seconds"] / usage["seconds"]})

    def wait_for_last_change(copy):
        wait_until(lambda: copy.sql(f"SELECT 1 FROM t{count - 1} WHERE id = 101"), "the copy", timeout=3600)

    heat("load", subscription.load)
    source.script("".join(CHANGE.format(number) for number in range(count)))
    heat("catch-up", subscription.drain, wait_for_last_change)
    for copy in copies:
        assert_equal(source, copy)
