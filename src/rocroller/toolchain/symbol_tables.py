"""The tables in which a loader finds a code object's symbols."""

import struct
from collections.abc import Iterable, Sequence

_BLOOM_SHIFT, _BLOOM_BITS_PER_NAME, _NAMES_PER_BUCKET = 26, 12, 4


def string_table(names: Iterable[bytes]) -> tuple[bytes, dict[bytes, int]]:
    """The table, and where each name starts in it."""
    table, starts = bytearray(1), {}
    for name in dict.fromkeys(names):
        starts[name] = len(table)
        table += name + b"\0"
    return bytes(table), starts


def hash_table(names: Sequence[bytes]) -> bytes:
    """System V's, with a bucket for each symbol. The first symbol is the null one."""
    count = len(names) + 1
    buckets, chains = [0] * count, [0] * count
    for number, name in enumerate(names, 1):
        value = 0
        for byte in name:
            value = (value << 4) + byte
            value = (value ^ value >> 24 & 0xF0) & 0x0FFFFFFF
        chains[number], buckets[value % count] = buckets[value % count], number
    return struct.pack(f"<{2 + 2 * count}I", count, count, *buckets, *chains)


def gnu_bucket(name: bytes, count: int) -> int:
    """Its bucket, among `count` names."""
    return _gnu_hash(name) % _bucket_count(count)


def gnu_hash_table(names: Sequence[bytes]) -> bytes:
    """`names` must be in the order of their buckets. A set low bit ends a bucket's chain."""
    bloom = [0] * 2 ** (len(names) * _BLOOM_BITS_PER_NAME // 64).bit_length()
    buckets, chains = [0] * _bucket_count(len(names)), list[int]()
    for number, value in enumerate(map(_gnu_hash, names), 1):
        bloom[value // 64 % len(bloom)] |= 1 << value % 64 | 1 << (value >> _BLOOM_SHIFT)
        if buckets[value % len(buckets)]:
            chains[-1] &= ~1
        else:
            buckets[value % len(buckets)] = number
        chains.append(value | 1)
    header, words = (len(buckets), 1, len(bloom), _BLOOM_SHIFT), [*buckets, *chains]
    return struct.pack(f"<4I{len(bloom)}Q{len(words)}I", *header, *bloom, *words)


def _bucket_count(names: int) -> int:
    return max(names // _NAMES_PER_BUCKET, 1)


def _gnu_hash(name: bytes) -> int:
    value = 5381
    for byte in name:
        value = (value * 33 + byte) % 2**32
    return value
