"""An XML file's rows, as documents: attributes and child elements become members, and a repeated one a list."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, BinaryIO, NoReturn
from xml.sax.saxutils import escape

from lxml import etree

from tailrace.model.errors import TableError
from tailrace.sources.files.content import MAX_DEPTH, MAX_ROW_BYTES, Document, too_deep

_READ = 1 << 16
_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"
_NIL = f"{_XSI}nil"
_NOT_CONTENT = (f"{_XSI}schemaLocation", f"{_XSI}noNamespaceSchemaLocation", _NIL)
_USUAL_PREFIXES = {_XSI[1:-1]: "xsi", "http://www.w3.org/XML/1998/namespace": "xml"}
_RECORD_FIX = "Set `record` to the rows' element."

Element = Any


class _NothingOutside(etree.Resolver):  # type: ignore[misc]
    """Whatever a file refers to, such as a DTD, is taken as empty, so that no other file or address is opened."""

    def resolve(self, url: str, public_id: str, context: object) -> object:
        return self.resolve_string(" ", context)


def _refuse_entities() -> NoReturn:
    raise TableError("It uses entities of its own, which are not expanded.", "Write their text in their place.")


def _events(stream: BinaryIO) -> Iterator[tuple[str, Element]]:
    """Besides each element's start and end, there is a `read` for each piece of the file."""
    parser = etree.XMLPullParser(
        events=("start", "end"),
        attribute_defaults=True,
        resolve_entities=False,
        remove_comments=True,
        remove_pis=True,
        collect_ids=False,
        huge_tree=True,
    )
    parser.resolvers.add(_NothingOutside())
    data = stream.read(_READ).lstrip(b" \t\r\n")
    while True:
        failure = ""
        try:
            if data:
                parser.feed(data)
            else:
                parser.close()
        except etree.XMLSyntaxError as error:
            failure = error.msg
        for fault in parser.feed_error_log:
            if "UNDECLARED_ENTITY" in fault.type_name:
                _refuse_entities()
            if fault.level >= etree.ErrorLevels.ERROR:
                failure = failure or f"{fault.message}, line {fault.line}"
        # The events come first, since one of them may show a cause that is easier to understand.
        yield from parser.read_events()
        if failure:
            reason = failure.splitlines()[0]
            raise TableError(f"It is cut short, or is not XML in the encoding that it declares: {reason:.200}.")
        if not data:
            return
        yield "read", None
        data = stream.read(_READ)


def read_rows(stream: BinaryIO, record: str | None) -> Iterator[Document]:
    """The rows are the elements called `record`, or else the root's children."""
    row: Element = None
    first: Element = None
    depth = 0
    size = 0
    for event, element in _events(stream):
        if event == "read":
            size += _READ
            if size > MAX_ROW_BYTES:
                raise TableError(f"A row is longer than {MAX_ROW_BYTES >> 20} MB, the limit.", _RECORD_FIX)
        elif event == "start":
            depth += 1
            if depth > MAX_DEPTH:
                too_deep()
            if depth == 1:
                declarations = element.getroottree().docinfo.internalDTD
                if declarations is not None and declarations.entities():
                    _refuse_entities()
            if row is None and _is_row(element, depth, record):
                row = element
                if first is None:
                    first = row
                if row.tag != first.tag and not record:
                    raise TableError(f"Its root holds both <{_written(first)}> and <{_written(row)}>.", _RECORD_FIX)
        else:
            depth -= 1
            if element is row:
                yield _row(row)
                row = None
            if row is None:
                size = 0
                _forget(element)


def _is_row(element: Element, depth: int, record: str | None) -> bool:
    if record:
        return record in (_local(element.tag), _written(element))
    return depth == 2


def _forget(element: Element) -> None:
    """Frees what has been read, so that a long file needs no memory."""
    element.clear(keep_tail=True)
    while element.getprevious() is not None:
        del element.getparent()[0]


def _local(tag: str) -> str:
    return tag.rpartition("}")[2]


def _namespace(tag: str) -> str:
    return tag.rpartition("}")[0][1:]


def _written(element: Element) -> str:
    return f"{element.prefix}:{_local(element.tag)}" if element.prefix else _local(element.tag)


def _row(element: Element) -> Document:
    home = _namespace(element.tag)
    members = _attributes(element, home)
    _add_children(members, element, home)
    text = _markup(element) if _is_mixed(element) else element.text or ""
    if text.strip():
        _add(members, "text", text)
    return members


def _value(element: Element, home: str) -> object:
    """`home` is the row's namespace, whose names need no prefix."""
    members = _attributes(element, home)
    if element.get(_NIL, "").strip() in ("true", "1") and not len(element) and not (element.text or "").strip():
        return members | {"xsi:nil": "true"} if members else None
    if len(element) and not _is_mixed(element):
        _add_children(members, element, home)
        return members
    text = _markup(element) if len(element) else element.text or ""
    if members and text.strip():
        _add(members, "text", text)
    return members or text


def _attributes(element: Element, home: str) -> Document:
    members: Document = {}
    for tag, value in element.items():
        if tag in _NOT_CONTENT:
            continue
        name = _local(tag)
        namespace = _namespace(tag)
        if namespace and (namespace != home or name in element.attrib):
            prefixes = {uri: prefix for prefix, uri in element.nsmap.items() if prefix} | _USUAL_PREFIXES
            name = f"{prefixes[namespace]}:{name}" if namespace in prefixes else tag
        members[name] = value
    return members


def _add_children(members: Document, element: Element, home: str) -> None:
    names = {child.tag: _local(child.tag) if _namespace(child.tag) == home else _written(child) for child in element}
    uses = Counter(names.values())
    for child in element:
        name = names[child.tag]
        # Where no prefix tells two namespaces apart, the foreign one is spelled out, as in {urn:bank}id.
        if uses[name] > 1 and _namespace(child.tag) != home:
            name = f"{{{_namespace(child.tag)}}}{_local(child.tag)}"
        _add(members, name, _value(child, home))


def _is_mixed(element: Element) -> bool:
    """Says whether it has both child elements and words of its own."""
    texts = [element.text, *(child.tail for child in element)]
    return len(element) > 0 and any(text and text.strip() for text in texts)


def _markup(element: Element) -> str:
    """Returns what is inside an element as XML, which is the one form that keeps its words and tags in order."""
    parts = [escape(element.text or "")]
    for child in element:
        # A copy declares only the namespaces that it uses. The text after the child is written with it.
        parts.append(etree.tostring(deepcopy(child), encoding="unicode"))
    return "".join(parts)


def _add(members: Document, name: str, value: object) -> None:
    if name not in members:
        members[name] = value
    elif isinstance(members[name], list):
        members[name].append(value)
    else:
        members[name] = [members[name], value]
