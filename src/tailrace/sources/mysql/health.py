"""How far behind the binlog a task is, and how long the server will keep what it needs."""

from tailrace.model.errors import Gap
from tailrace.model.source import LogHealth
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.place import Place
from tailrace.sources.mysql.readiness import read_variables, retention_seconds
from tailrace.sources.mysql.stream import dump_lock

_SENDING = ("Sending to client", "Writing to net")


def health(binlog: Binlog, captured: Place | None, lock: str, sizes: dict[str, int]) -> LogHealth:
    """`sizes` remembers purged files between calls, so that the amount written never falls."""
    connection = binlog.connection
    files = binlog.files()
    sizes |= files
    names = list(files)
    facts = {"binlog file being written": names[-1], "oldest binlog file": names[0]}
    unread = headroom = None
    if captured and captured.server == binlog.server_id and captured.file in files:
        facts["binlog file being read"] = captured.file
        later = names[names.index(captured.file) + 1 :]
        unread = max(files[captured.file] - captured.offset, 0) + sum(files[name] for name in later)
        headroom = retention_seconds(read_variables(connection))
        if headroom and later:
            # A file's age counts from its last write, which is when the next one began.
            age = connection.run("SELECT unix_timestamp()")[0][0] - binlog.start_of(later[0]).created
            headroom = max(headroom - age, 0)
    elif captured:
        try:
            binlog.require(captured, thoroughly=True)
        except Gap:
            headroom = 0
    ((holder,),) = connection.run("SELECT IS_USED_LOCK(%s)", [lock])
    query = "SELECT state FROM information_schema.processlist WHERE id = IS_USED_LOCK(%s)"
    states = connection.run(query, [dump_lock(lock, holder)]) if holder else []
    waits = any(state in _SENDING for (state,) in states)
    return LogHealth(sum(sizes.values()), unread, headroom_seconds=headroom, sender_waits=waits, facts=facts)
