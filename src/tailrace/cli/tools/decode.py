import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

from tailrace.model.errors import TailraceError, UsageError

if TYPE_CHECKING:
    from tailrace.formats.mainframe.layout import Layout
    from tailrace.formats.mainframe.options import RecordOptions


def _option(help_: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help_, metavar=metavar, show_default=False)


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The data, or - for standard input.")],
    copybook: Annotated[Path, _option("Its COBOL copybook.", "PATH")],
    ccsid: Annotated[list[str] | None, _option("The code page: 37 by default. FIELD=N is for one field.", "N")] = None,
    recfm: Annotated[
        str | None, _option("Fixed (default), with RDWs, in blocks, an IMS unload, or text.", "f|v|vb|ims|lines")
    ] = None,
    output: Annotated[
        Path | None, _option("Write this file; as Parquet if it ends in .parquet.", "PATH", "--output", "-o")
    ] = None,
    lrecl: Annotated[int | None, _option("The length of fixed records, if not the copybook's.", "N")] = None,
    rdw: Annotated[str | None, _option("ibm (default), exclusive, little or little-exclusive.", "FORM")] = None,
    odo: Annotated[str | None, _option("Whether DEPENDING ON tables take their whole room.", "full|short")] = None,
    floats: Annotated[str | None, _option("COMP-1 and COMP-2: IBM's (default) or IEEE.", "hex|ieee")] = None,
    bad_numbers: Annotated[str | None, _option("What a blank or invalid number does.", "fail|trim|null|zero")] = None,
    layout_field: Annotated[str | None, _option("The field that tells the layouts apart.", "FIELD")] = None,
    layout: Annotated[
        list[str] | None, _option("Its group, or skip, for a value; * is any other.", "VALUE=GROUP")
    ] = None,
    count_field: Annotated[
        str | None, _option("The header's or trailer's count of records, to check.", "FIELD")
    ] = None,
    count_all: Annotated[bool, typer.Option("--count-all", help="That count includes headers and trailers.")] = False,
    header_bytes: Annotated[int, _option("Bytes to skip at the start.", "N")] = 0,
    trailer_bytes: Annotated[int, _option("Bytes to skip at the end.", "N")] = 0,
    header_records: Annotated[int, _option("Records to skip at the start.", "N")] = 0,
    trailer_records: Annotated[int, _option("Records to skip at the end.", "N")] = 0,
) -> None:
    """Print a mainframe file's records as JSON Lines, or write them as Parquet."""
    from tailrace.formats.mainframe.copybook.tree import read_copybook
    from tailrace.formats.mainframe.layout import Layout

    pages = {field: number for field, _, number in (text.rpartition("=") for text in ccsid or ())}
    if wrong := [text for text in layout or () if "=" not in text]:
        raise UsageError(f"--layout {wrong[0]} lacks its value.", "Write --layout VALUE=GROUP.")
    options = _options(
        ccsid=pages.pop("", None),
        ccsids=pages,
        recfm=recfm,
        lrecl=lrecl,
        rdw=rdw,
        odo=odo,
        floats=floats,
        bad_numbers=bad_numbers,
        layout_field=layout_field,
        layouts={value: group for value, _, group in (text.rpartition("=") for text in layout or ())},
        count_field=count_field,
        count_all=count_all,
        header_bytes=header_bytes,
        trailer_bytes=trailer_bytes,
        header_records=header_records,
        trailer_records=trailer_records,
    )
    described = Layout(read_copybook(copybook), options)
    if str(output) == "-":
        output = None
    if output and not output.parent.is_dir():
        raise UsageError(f"--output {output}: there is no folder {output.parent}.")
    if output and output.resolve() in (file.resolve(), copybook.resolve()):
        raise UsageError(f"--output would overwrite {output}, which is being read.")
    write = _parquet if output and output.suffix.lower() == ".parquet" else _json_lines
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source, _sink(output) as sink:
            write(described, source, sink)
    except BrokenPipeError:  # As in `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise TailraceError(f"{error.filename or output or file}: {error.strerror or error}.") from None


def _options(**given: object) -> "RecordOptions":
    from pydantic import ValidationError

    from tailrace.formats.mainframe.options import RecordOptions

    try:
        return RecordOptions.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0]).replace("_", "-").replace("ccsids", "ccsid")
        raise UsageError(f"--{name} {fault['input']}: {fault['msg']}.") from None


@contextmanager
def _sink(output: Path | None) -> Iterator[BinaryIO]:
    """A file appears whole or not at all."""
    if output is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif output.exists() and not output.is_file():
        with output.open("wb") as device:
            yield device
    else:
        draft = output.with_name(f".{output.name}.{os.getpid()}.draft")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(output)
        finally:
            draft.unlink(missing_ok=True)


def _json_lines(layout: "Layout", source: BinaryIO, sink: BinaryIO) -> None:
    from tailrace.formats.json_lines import joined
    from tailrace.formats.mainframe.nested import as_json
    from tailrace.formats.mainframe.records import RecordReader

    for piece in RecordReader(layout).read(source):
        sink.write(joined(as_json(layout.record, piece.records, "\n")))


def _parquet(layout: "Layout", source: BinaryIO, sink: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tailrace.formats.mainframe.nested import as_typed
    from tailrace.formats.mainframe.records import RecordReader

    reader = RecordReader(layout)
    schema = pa.schema(as_typed(layout.record, reader.empty()).type)
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for piece in reader.read(source):
            writer.write_batch(pa.RecordBatch.from_struct_array(as_typed(layout.record, piece.records)))
