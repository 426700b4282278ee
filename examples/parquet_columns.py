"""Fetches the chunks of some columns of a Parquet file in one readv, ready for a GPU decoder.

python examples/parquet_columns.py FILE COLUMN...
"""

import sys

import pyarrow.parquet
import torch

import headrace


def fetch(path: str, columns: list[str], device: str) -> dict[tuple[int, str], torch.Tensor]:
    """The stored bytes of each chunk, by row group and column."""
    footer = pyarrow.parquet.read_metadata(path)
    chunks, ranges = {}, []
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema in columns:
                buffer = torch.empty(column.total_compressed_size, dtype=torch.uint8, device=device)
                chunks[number, column.path_in_schema] = buffer
                ranges.append((buffer, column.dictionary_page_offset or column.data_page_offset))
    with headrace.open(path) as file:
        report = file.readv(ranges).result()
        print(f"{len(chunks)} chunks, {report.bytes} of {file.size} bytes, by {report.routes}")
    return chunks


if __name__ == "__main__":
    fetch(sys.argv[1], sys.argv[2:], "cuda" if torch.cuda.is_available() else "cpu")
