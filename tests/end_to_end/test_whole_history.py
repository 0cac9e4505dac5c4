"""Under random writes, alterations and kills, each key gets every version that the application committed, in order."""

import random
from collections import defaultdict

import pytest

from tests.harness.waiting import wait_until
from tests.servers.mysql import MariaDBServer

DAYS = range(1, 5)
DELETED = "deleted"


class Application:
    """Each write gives its row a number that was never used before, so the number names that version."""

    def __init__(self, source, chance):
        self.source, self.chance = source, chance
        self.column, self.extras = "n", []
        self.numbers = iter(range(1, 10**6))
        self.live = {}
        self.logged = defaultdict(list)
        self.unlogged = set()
        """Versions and deletions that the log does not show. A mend may find them, or a later change may come first."""
        self.batch_job = None

    def run(self, statement):
        print(statement)
        self.source.sql(statement)

    def wrote(self, key, version, logged=True):
        self.logged[key].append(version)
        if not logged:
            self.unlogged.add((key, len(self.logged[key]) - 1))
        if version == DELETED:
            del self.live[key]
        else:
            self.live[key] = version

    def write(self):
        key = self.chance.choice(DAYS), self.chance.randint(1, 4)
        where, number = "day = {} AND id = {}".format(*key), next(self.numbers)
        if key not in self.live:
            self.run(f"INSERT INTO t (day, id, {self.column}) VALUES ({key[0]}, {key[1]}, {number})")
            self.wrote(key, number)
        elif self.chance.random() < 0.75:
            self.run(f"UPDATE t SET {self.column} = {number} WHERE {where}")
            self.wrote(key, number)
        else:
            self.run(f"DELETE FROM t WHERE {where}")
            self.wrote(key, DELETED)

    def lose_day(self, day, logged):
        for key in [key for key in self.live if key[0] == day]:
            self.wrote(key, DELETED, logged)

    def rename(self):
        fresh = f"n{next(self.numbers)}"
        self.run(f"ALTER TABLE t RENAME COLUMN {self.column} TO {fresh}")
        self.column = fresh

    def add_or_drop(self):
        if self.extras and self.chance.random() < 0.5:
            self.run(f"ALTER TABLE t DROP COLUMN {self.extras.pop()}")
        else:
            self.extras.append(f"x{next(self.numbers)}")
            self.run(f"ALTER TABLE t ADD COLUMN {self.extras[-1]} int")

    def toggle_batch_job(self):
        if self.batch_job:
            self.batch_job.commit()
            self.batch_job.close()
            self.batch_job = None
        else:
            self.batch_job = self.source.connect(autocommit=False)
            self.batch_job.cursor().execute("INSERT INTO job VALUES (1)")

    def step(self):
        events = [self.rename, self.add_or_drop, self.widen, self.toggle_batch_job, self.bulk, self.bulk]
        (self.write if self.chance.random() < 0.8 else self.chance.choice(events))()


class OnPostgres(Application):
    """Its days are partitions."""

    def create(self):
        self.source.script("""
            CREATE TABLE job (n int);
            CREATE TABLE t (day int, id int, n int, PRIMARY KEY (day, id)) PARTITION BY LIST (day);
        """)
        for day in DAYS:
            self.run(f"CREATE TABLE t{day} PARTITION OF t FOR VALUES IN ({day})")

    def widen(self):
        self.run(f"ALTER TABLE t ALTER {self.column} TYPE bigint")

    def bulk(self):
        day = self.chance.choice(DAYS)
        self.lose_day(day, logged=False)
        if self.chance.random() < 0.5:
            self.run(f"TRUNCATE t{day}")
            return
        number = next(self.numbers)
        self.run(f"""
            DROP TABLE t{day};
            CREATE TABLE t{day} (LIKE t INCLUDING ALL);
            INSERT INTO t{day} (day, id, {self.column}) VALUES ({day}, 1, {number});
            ALTER TABLE t ATTACH PARTITION t{day} FOR VALUES IN ({day})
        """)
        self.wrote((day, 1), number, logged=False)


class OnMariaDB(Application):
    """Its days are parents, whose deletion cascades."""

    def create(self):
        self.source.script("""
            CREATE TABLE job (n int);
            CREATE TABLE days (day int PRIMARY KEY);
            INSERT INTO days VALUES (1), (2), (3), (4);
            CREATE TABLE t (day int, id int, n int, PRIMARY KEY (day, id),
                            FOREIGN KEY (day) REFERENCES days (day) ON DELETE CASCADE);
        """)

    def widen(self):
        self.run(f"ALTER TABLE t MODIFY {self.column} bigint")

    def bulk(self):
        day = self.chance.choice(DAYS)
        self.run(f"DELETE FROM days WHERE day = {day}")
        self.lose_day(day, logged=True)
        self.run(f"INSERT INTO days VALUES ({day})")


@pytest.fixture(scope="module")
def mariadb():
    with MariaDBServer() as server:
        yield server


def fits(found, application, key, with_deletions):
    """Whether these are the key's versions in order, short of some that were never logged."""
    # A deletion that was found may be any of several, so every way to pair them is followed.
    rests = {tuple(found)}
    for index, version in enumerate(application.logged[key]):
        may_lack = (key, index) in application.unlogged or (version == DELETED and not with_deletions)
        rests = {rest[1:] for rest in rests if rest[:1] == (version,)} | (rests if may_lack else set())
    return () in rests


def by_key(rows):
    found = defaultdict(list)
    for day, id_, version in rows:
        found[day, id_].append(version)
    return found


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 12))])
@pytest.mark.parametrize("engine", ["postgres", "mariadb"])
def test_each_key_has_its_whole_sequence(request, engine, seed, target, make_task, cleanup):
    chance = random.Random(seed)
    if engine == "postgres":
        application = OnPostgres(request.getfixturevalue("source"), chance)
    else:
        application = OnMariaDB(cleanup.enter_context(request.getfixturevalue("mariadb").create_database()), chance)
    application.create()
    targets = {mode: {"url": target.url, "mode": mode, "schema": mode} for mode in ("history", "changes")}
    task = make_task(application.source, targets=targets, tables=["t", "days"] if engine == "mariadb" else ["t"])
    task.catch_up()
    for _ in range(3):
        for _ in range(chance.choice([10, 30])):
            application.step()
        running = task.start()
        running.wait_until(lambda: "has started" in running.log, "the start")  # noqa: B023
        for _ in range(3):
            for _ in range(chance.choice([5, 20])):
                application.step()
            seen = target.value("SELECT count(*) FROM changes.t")
            application.write()
            if chance.random() < 0.7:
                wait_until(lambda: target.value("SELECT count(*) FROM changes.t") > seen, lambda: running.log)  # noqa: B023
        running.assert_alive()
        running.kill()
    if application.batch_job:
        application.toggle_batch_job()
    task.catch_up()

    column = application.column
    history = by_key(target.sql(f"SELECT day, id, {column} FROM history.t ORDER BY _valid_from, {column}"))
    changes = target.sql(f"SELECT day, id, _op, {column} FROM changes.t WHERE _op <> 'update_before' ORDER BY _seq")
    assert "truncate" not in {op for _, _, op, _ in changes}
    changes = by_key((day, id_, DELETED if op == "delete" else number) for day, id_, op, number in changes)
    for key in {*application.logged, *history, *changes}:
        assert fits(history[key], application, key, with_deletions=False), (key, history[key], application.logged[key])
        assert fits(changes[key], application, key, with_deletions=True), (key, changes[key], application.logged[key])
    current = target.sql(f"SELECT day, id, {column} FROM history.t WHERE _valid_to IS NULL")
    assert sorted(current) == sorted((*key, number) for key, number in application.live.items())
    assert {key: found[-1] for key, found in changes.items() if found and found[-1] != DELETED} == application.live
    assert target.value("SELECT count(*) FROM history.t WHERE _valid_to < _valid_from") == 0
