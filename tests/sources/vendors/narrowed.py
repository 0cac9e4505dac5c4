"""The conformance suite's tables have exactly two columns, and a polled table needs a third for its cursor."""

from dataclasses import replace


def narrowed(source, hidden):
    """The source as a task that excludes that column sees it. Everything but its listing of tables is untouched."""
    tables, prepare, check, read, poll = source.tables, source.prepare, source.check, source.read, source.poll
    whole = {}

    def narrow():
        whole.update({table.id: table for table in tables()})
        return [replace(t, columns=tuple(c for c in t.columns if c.name != hidden)) for t in whole.values()]

    def widen(needs):
        return [replace(need, table=whole[need.table.id]) for need in needs]

    def changes(after, follow=source.changes):
        return _Narrow(follow(after), hidden)

    source.tables, source.changes = narrow, changes
    source.prepare, source.check = lambda needs, alter: prepare(widen(needs), alter), lambda needs: check(widen(needs))
    source.read = lambda table, columns: read(whole[table.id], columns)
    source.poll = lambda table, columns, cursor: poll(whole[table.id], columns, cursor)
    return source


class _Narrow:
    def __init__(self, stream, hidden):
        self.stream, self.hidden, self.release, self.close = stream, hidden, stream.release, stream.close

    def read(self, linger):
        chunk = self.stream.read(linger)
        batches = [replace(b, layout=tuple(n for n in b.layout if n != self.hidden)) for b in chunk.batches]
        return replace(chunk, batches=batches)
