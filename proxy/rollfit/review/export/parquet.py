"""Lines of fine-tuning data as Parquet, written a group of rows at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import json_  # new in pyarrow 19

from rollfit.core.wire import Json, dumps

_GROUP_BYTES = 8 << 20

# Each message and each tool is JSON. A struct would give every tool call the arguments of all the
# others, as nulls, and templates would print those.
_SCHEMAS = {
    "tokens": pa.schema(
        {"input_ids": pa.list_(pa.int32()), "assistant_masks": pa.list_(pa.int8())}
    ),
    "messages": pa.schema(
        {"messages": pa.list_(json_()), "tools": pa.list_(json_()), "chat_template_kwargs": json_()}
    ),
}


def write_parquet(file: BinaryIO, lines: Iterable[Json], format: str) -> None:
    schema = _SCHEMAS[format]
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(lines, schema):
            writer.write_table(pa.Table.from_batches(group).combine_chunks())


def _groups(lines: Iterable[Json], schema: pa.Schema) -> Iterator[list[pa.RecordBatch]]:
    group: list[pa.RecordBatch] = []
    size = 0
    for line in lines:
        columns = [_cell(line.get(column.name, []), column.type) for column in schema]
        group.append(pa.record_batch(columns, schema=schema))
        size += group[-1].nbytes + 4096  # with the objects that hold it
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _cell(value: Any, kind: pa.DataType) -> pa.Array:
    if kind == json_():
        return pa.array([dumps(value, valid_unicode=True)], pa.string()).cast(kind)
    if kind.value_type != json_():
        return pa.array([value], kind)
    texts = [dumps(item, valid_unicode=True) for item in value]
    return pa.array([texts], pa.list_(pa.string())).cast(kind)
