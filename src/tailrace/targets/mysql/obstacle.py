"""Finds who holds the lock that a task's writes wait for."""

from contextlib import suppress

from tailrace.model.errors import Problem, TailraceError
from tailrace.targets.mysql.session import MySQLSession
from tailrace.targets.sql.lock_holder import lock_problem

_ROW_LOCKS = {
    "mariadb": "SELECT blocking_trx_id FROM information_schema.innodb_lock_waits WHERE requesting_trx_id = {}",
    "mysql": """SELECT blocking_engine_transaction_id FROM performance_schema.data_lock_waits
                WHERE requesting_engine_transaction_id = {}""",
}
_TRANSACTIONS = """
SELECT p.id, p.user, p.command, TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(NOW(), '+00:00', 'SYSTEM')), p.info
FROM information_schema.innodb_trx JOIN information_schema.processlist p ON p.id = trx_mysql_thread_id
WHERE {} ORDER BY trx_started LIMIT 1"""


def obstacle(session: MySQLSession, writers: str) -> Problem | None:
    """`writers` is the query for the task's own connections."""
    ours = ", ".join(str(process) for (process,) in session.query(writers))
    if not ours:
        return None
    processes = f"SELECT state FROM information_schema.processlist WHERE id IN ({ours})"
    waits = bool(session.query(f"{processes} AND state LIKE 'Waiting for%lock'"))
    with suppress(TailraceError):  # The rest needs the PROCESS privilege.
        mine = f"SELECT trx_id FROM information_schema.innodb_trx WHERE trx_mysql_thread_id IN ({ours})"
        holders = []
        for (waiting,) in session.query(f"{mine} AND trx_state = 'LOCK WAIT'"):
            waits = True
            with suppress(TailraceError):
                blockers = session.query(_ROW_LOCKS[session.types.engine].format(int(waiting)))
                holders += [str(int(transaction)) for (transaction,) in blockers]
        # Where the server does not say, the oldest other transaction is the likeliest.
        which = f"trx_id IN ({', '.join(holders)})" if holders else f"p.id NOT IN ({ours})"
        for process, user, command, seconds, query in session.query(_TRANSACTIONS.format(which)) if waits else ():
            holder = f"connection {process} of user {user}{'' if holders else ' probably'}"
            return lock_problem(holder, "idle" if command == "Sleep" else "active", seconds, query, f"KILL {process};")
    fix = "`SHOW PROCESSLIST` shows the candidates, to a user with the PROCESS privilege."
    return Problem("Writes wait for a lock that another connection holds on the target.", fix) if waits else None
