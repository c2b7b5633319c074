"""Reads a Mooncake trace: one request a line, with a hash id for each block of its prompt."""

from pathlib import Path
from typing import Annotated

import msgspec

from splitfire.checkpoint.files import read_text
from splitfire.errors import SplitfireError

BLOCK_TOKENS = 512


class Record(msgspec.Struct, frozen=True):
    timestamp_ms: Annotated[float, msgspec.Meta(ge=0, le=1e16)] = msgspec.field(name="timestamp")
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: list[int]  # the last block may be partial


def read_trace(path: Path) -> list[Record]:
    """In order of arrival."""
    decoder, records = msgspec.json.Decoder(Record, strict=False), []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.strip()):
            continue
        try:
            record = decoder.decode(line)
        except msgspec.DecodeError as error:
            raise SplitfireError(f"{path}, line {number} is not a request of a Mooncake trace: {error}") from None
        if len(record.hash_ids) != (blocks := -(-record.input_length // BLOCK_TOKENS)):
            raise SplitfireError(
                f"{path}, line {number}: input_length {record.input_length:,} needs {blocks:,} hash_ids, "
                f"one for each {BLOCK_TOKENS} tokens, but there are {len(record.hash_ids):,}"
            )
        records.append(record)
    if not records:
        raise SplitfireError(f"{path} holds no requests")
    return sorted(records, key=lambda record: record.timestamp_ms)
