"""A workload in which any lost, doubled or half-applied transaction breaks a rule that one query can check.

Each transaction moves money between `checking` and `savings`, moves one walker's primary key a step along, writes
that step and the amount to the keyless `trail`, and swaps one of the keyless, heavily duplicated `tokens`.
"""

import random
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

from tests.harness.background import repeating

ACCOUNTS = 2000
WALKERS = 2
TOKENS = 50
TABLES = {"checking", "savings", "walkers", "trail", "tokens"}

POSTGRES_SETUP = f"""
    CREATE TABLE checking (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE savings (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE walkers (walker int, step int, PRIMARY KEY (walker, step));
    CREATE TABLE trail (walker int, step int, amount int);
    CREATE TABLE tokens (walker int, colour int);
    ALTER TABLE trail REPLICA IDENTITY FULL;
    ALTER TABLE tokens REPLICA IDENTITY FULL;
    INSERT INTO checking SELECT g, 0 FROM generate_series(1, {ACCOUNTS}) g;
    INSERT INTO savings SELECT * FROM checking;
    INSERT INTO walkers SELECT g, 0 FROM generate_series(1, {WALKERS}) g;
    INSERT INTO tokens SELECT walker, g % 3 FROM walkers, generate_series(1, {TOKENS}) g;
"""

POSTGRES_TRANSFER = """
    UPDATE checking SET balance = balance - {amount} WHERE id = {payer};
    UPDATE savings SET balance = balance + {amount} WHERE id = {payee};
    UPDATE walkers SET step = step + 1 WHERE walker = {walker};
    INSERT INTO trail SELECT walker, step, {amount} FROM walkers WHERE walker = {walker};
    DELETE FROM tokens WHERE ctid = (SELECT ctid FROM tokens WHERE walker = {walker} LIMIT 1);
    INSERT INTO tokens VALUES ({walker}, {amount} % 3);
    UPDATE tokens SET colour = (colour + 1) % 3
    WHERE ctid = (SELECT ctid FROM tokens WHERE walker = {walker} LIMIT 1);
"""

# Each rule is one statement, hence one snapshot, and gives 0. It applies once the tables it names exist.
RULES = {
    "money is conserved": "SELECT (SELECT sum(balance) FROM {checking}) + (SELECT sum(balance) FROM {savings})",
    "no account is lost": f"SELECT (SELECT count(*) FROM {{checking}}) - {ACCOUNTS}",
    "the trail explains the savings": (
        "SELECT (SELECT sum(balance) FROM {savings}) - (SELECT coalesce(sum(amount), 0) FROM {trail})"
    ),
    "each walker has one key": f"SELECT count(*) - {WALKERS} FROM {{walkers}}",
    "each walker is at the end of its trail": (
        "SELECT (SELECT sum(step) FROM {walkers}) - (SELECT count(*) FROM {trail})"
    ),
    "no step is skipped or repeated": (
        "SELECT count(*) FROM (SELECT walker FROM {trail} GROUP BY walker"
        " HAVING count(*) <> max(step) OR count(*) <> count(DISTINCT step)) AS broken"
    ),
    "tokens keep their number": f"SELECT count(*) - {WALKERS * TOKENS} FROM {{tokens}}",
}


class Bank:
    """The writing side. Another kind of source passes its own spelling of the two scripts."""

    pause = 0.015
    """Seconds between one walker's transfers."""

    def __init__(self, source, seed, *, setup=POSTGRES_SETUP, transfer=POSTGRES_TRANSFER):
        self.source = source
        self._seed = seed
        self._transfer = transfer
        source.script(setup)

    def steps(self):
        return self.source.value("SELECT sum(step) FROM walkers")

    @contextmanager
    def writing(self):
        with ExitStack() as stack:
            for walker in range(1, WALKERS + 1):
                transfers = stack.enter_context(closing(self._transfers(walker)))
                stack.enter_context(repeating(transfers.__next__, self.pause))
            yield

    def _transfers(self, walker):
        chance = random.Random(f"{self._seed}/{walker}")
        while True:
            with suppress(*self.source.transient_errors), self.source.connect() as connection:
                while True:
                    payer, payee = chance.randint(1, ACCOUNTS), chance.randint(1, ACCOUNTS)
                    values = {"walker": walker, "payer": payer, "payee": payee, "amount": chance.randint(1, 99)}
                    connection.cursor().execute(self._transfer.format(**values))
                    yield
            yield


class Auditor:
    """The reading side. `steps` is how far the last reading of all the tables had got."""

    def __init__(self, target, schema="public"):
        self.target = target
        self.steps = -1
        self._schema = schema
        self._joined = set()
        self._lock = threading.Lock()

    def audit(self):
        with self._lock, suppress(*self.target.transient_errors), self.target.reading() as reader:
            present = {name: f"{self._schema}.{name}" for name in TABLES if (self._schema, name) in reader.tables}
            assert self._joined <= set(present), f"Tables left the target: {self._joined - set(present)}"
            self._joined = set(present)
            for rule, query in RULES.items():
                if all(name in present for name in TABLES if f"{{{name}}}" in query):
                    ((error,),) = reader.query(query.format(**present))
                    assert error == 0, f"A reader of the target saw this rule broken, by {error}: {rule}"
            if self._joined == TABLES:
                ((steps,),) = reader.query(f"SELECT sum(step) FROM {present['walkers']}")
                assert steps >= self.steps, f"The target went back from step {self.steps} to {steps}"
                self.steps = steps

    @contextmanager
    def target_crashing(self):
        """A crash may take back commits that the target had not flushed, so earlier readings no longer bind."""
        with self._lock:
            yield
            self.steps = -1
