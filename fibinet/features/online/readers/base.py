"""The interface of a reader, and the parts of Feast's storage format that readers share."""

import struct
from collections.abc import Iterable
from typing import Protocol

from feast.infra.key_encoding_utils import serialize_entity_key

from fibinet.features.online.layout import create_entity_key

TIMEOUT_SECONDS = 1.0
_LENGTH = struct.Struct("<I")


class Reader(Protocol):
    """Reads rows of one packed table. An implementation must be safe to share between threads."""

    def read_values(self, keys: list[str]) -> bytes:
        """Return a JSON array of each key's stored value, with `null` for a missing key."""


def get_key_prefix(table_name: str) -> bytes:
    """Return the bytes that start each serialized entity key of a packed table."""
    return serialize_entity_key(create_entity_key([table_name], [""]))[: -_LENGTH.size]


def serialize_keys(prefix: bytes, keys: list[str]) -> list[bytes]:
    """Serialize entity keys as Feast does: the prefix, the value's length, and the value."""
    return [prefix + _LENGTH.pack(len(key)) + key for key in map(str.encode, keys)]


def join_stored_values(values: Iterable[bytes | None]) -> bytes:
    """Return the JSON array of serialized protobuf values, each of which has one bytes field."""
    return b"[" + b",".join(_get_payload(value) if value else b"null" for value in values) + b"]"


def _get_payload(value: bytes) -> bytes:
    """Skip the field's tag, which is one byte, and its length, which is a varint."""
    start = 2
    while value[start - 1] > 127:
        start += 1
    return value[start:]
