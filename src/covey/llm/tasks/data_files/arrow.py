"""Rows from a Parquet file, or from the Arrow tables of a data set."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from covey.errors import UsageError
from covey.llm.tasks.data_files import columns, limits
from covey.llm.tasks.protocol import Problem

BATCH_ROWS = 1024


def parquet_rows(path: Path) -> Iterator[Problem]:
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            _measure(path, file.metadata)
            columns.row([(column, None) for column in file.schema_arrow.names], path.name)
            yield from rows(file.iter_batches(BATCH_ROWS, use_threads=False), path.name)
    except MemoryError:  # Arrow's MemoryError is also an ArrowException
        raise
    except (pyarrow.ArrowException, ValueError) as error:
        raise UsageError(f"{path.name} is not a whole Parquet file. Save it again. ({error})") from None


def rows(batches: Iterable[Any], name: str) -> Iterator[Problem]:
    number = 0
    for batch in batches:
        for index, field in enumerate(batch.schema):
            if field.type == pyarrow.float32():  # or 0.1 would be read as 0.10000000149011612
                batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
        for row in batch.to_pylist():
            number += 1
            yield Problem(f"row {number} of {name}", row)


def _measure(path: Path, metadata: Any) -> None:
    """Check the size of the decoded rows. The sizes in the file count a repeated value only once."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [(i, group.column(k)) for i, group in enumerate(groups) for k in range(group.num_columns)]
    size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for _, chunk in chunks)
    limits.check_size(path.name, metadata.num_rows, size)
    coded = [(i, c) for i, c in chunks if c.has_dictionary_page and c.physical_type == "BYTE_ARRAY"]
    paths = list({chunk.path_in_schema for _, chunk in coded})
    with pyarrow.parquet.ParquetFile(path, read_dictionary=paths, pre_buffer=False) as file:
        for index, chunk in coded:
            if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                continue  # Arrow cannot read these as a dictionary
            (column,) = file.read_row_group(index, [chunk.path_in_schema], use_threads=False).columns
            size += max(0, sum(map(_decoded_bytes, column.chunks)) - chunk.total_uncompressed_size)
            limits.check_size(path.name, size=size)
    limits.check_size(path.name, metadata.num_rows, size)


def _decoded_bytes(array: Any) -> int:
    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary)
        return int(pyarrow.compute.sum(lengths.take(array.indices)).as_py() or 0)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_decoded_bytes, array.flatten()))
    return _decoded_bytes(array.values) if pyarrow.types.is_nested(array.type) else int(array.nbytes)
