"""Saved kernels with one field of their record changed, and a checksum that is right again."""

import copy
import json
import struct
import zlib

_FOOTER = struct.Struct("<QI16s")
ABSURD = (None, -1, 0, 1, 2, 7, 10**6, 2**31, 2**70, "", "x", "k", [], [[1]], {}, 1.5, True)
DROPPED = object()


def record_of(data):
    length, _, _ = _FOOTER.unpack(data[-_FOOTER.size :])
    return json.loads(data[length + 1 : -_FOOTER.size])


def with_record(data, record):
    length, _, magic = _FOOTER.unpack(data[-_FOOTER.size :])
    body = data[: length + 1] + json.dumps(record).encode()
    return body + _FOOTER.pack(length, zlib.crc32(body), magic)


def paths(data, path=()):
    """The keys that lead to each part of some plain data."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield (*path, key)
            yield from paths(data[key], (*path, key))


def with_value(data, path, value):
    parent = result = copy.deepcopy(data)
    for key in path[:-1]:
        parent = parent[key]
    if value is DROPPED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return result
