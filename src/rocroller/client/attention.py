"""One attention problem, as the tuner's and rrperf's flags state it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rocroller import runtime
from rocroller.client import flag_readers as read
from rocroller.command import Attention, Pages, Scalar, Tensor, node
from rocroller.command.attention import DEPTH_STEP, MAX_DEPTH, MIN_SLOTS, SCORE
from rocroller.command.expand import call
from rocroller.dtypes import DType, dtype, f32, i32
from rocroller.errors import Error, UnsupportedError
from rocroller.expr import ceil_div
from rocroller.generated import Generated
from rocroller.runtime import Device
from rocroller.target import Target
from rocroller.verify.attention import AttentionTrial

_COUNT = read.whole(1, 2**24)
FLAGS: dict[str, read.Reader] = {
    **dict.fromkeys(("batch", "heads", "kv_heads", "queries", "keys"), _COUNT),
    **dict.fromkeys(("head_size", "value_size"), read.whole(DEPTH_STEP, MAX_DEPTH)),
    "dtype": read.element_type("half", "bf16"),
    "causal": read.boolean,
    "window": _COUNT,
    "softcap": read.whole(1, 10**6),
    "page_size": read.whole(MIN_SLOTS, 2**14),
    "fp8_cache": read.boolean,
    "arch": read.text,
}
# With sizes cut to these, the emulator checks a kernel in seconds.
_CHECKED = {"batch": 2, "kv_heads": 1, "heads": 128, "queries": 150, "keys": 600}
_CHECKED_ROWS = 2400  # queries times heads
_MAX_PAGES = 2**20  # the timing model reads no larger table


def checked(flags: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """The FLAGS among `flags` as plain values, in any letter case. Any other is refused."""
    found = {}
    for key, value in flags.items():
        if (name := str(key).strip().lower().replace("-", "_")) not in FLAGS:
            raise Error(f"{origin}: attention has no {key!r:.60}; give some of {', '.join(FLAGS)}")
        try:
            found[name] = FLAGS[name](value)
        except ValueError as wanted:
            raise Error(f"{origin}: {name} cannot be {value!r:.60}; give {wanted}") from None
    return found


def parsed(text: str, origin: str) -> dict[str, Any]:
    """Of text such as "heads=8,keys=4096,causal"."""
    pairs = (word.partition("=") for word in re.split(r"[,\s]+", text) if word)
    return checked({name: value if equals else True for name, equals, value in pairs}, origin)


@dataclass(frozen=True)
class AttentionShape:
    """`queries` and `keys` are those of each sequence."""

    arch: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    dtype: str = "bf16"
    causal: bool = False
    window: int = 0
    softcap: int = 0
    page_size: int = 0
    fp8_cache: bool = False

    origin = ""  # as a Gemm's: it is never a line of a file
    rotating_bytes = 2**28  # of copies that take turns, so that no cache holds the keys

    @staticmethod
    def of(flags: Mapping[str, Any]) -> AttentionShape:
        """With the defaults of what `checked` flags leave out."""
        own = {"arch": "", "batch": 1, "heads": 32, "keys": 4096, "head_size": 128, **flags}
        is_paged = "page_size" in own
        own.setdefault("queries", 1 if is_paged else own["keys"])
        own = {"kv_heads": own["heads"], "value_size": own["head_size"], "causal": is_paged} | own
        shape = AttentionShape(**own)
        if shape.heads % shape.kv_heads:
            raise Error(f"{shape.heads} heads are no multiple of {shape.kv_heads} kv_heads")
        if shape.head_size % DEPTH_STEP or shape.value_size % DEPTH_STEP:
            raise Error(f"head_size and value_size must be multiples of {DEPTH_STEP}")
        if is_paged and not shape.causal:
            raise Error("attention with a page_size is always causal; leave causal out")
        if shape.fp8_cache and not is_paged:
            raise Error("only pages may be fp8; give a page_size")
        if is_paged and shape.sizes["page"] > _MAX_PAGES:
            raise Error(f"this takes over {_MAX_PAGES:,} pages; use larger pages, or fewer keys")
        return shape

    def __str__(self) -> str:
        depths = "/".join(map(str, dict.fromkeys((self.head_size, self.value_size))))
        sizes = f"attention {self.dtype} {self.batch} of {self.queries}x{self.keys}x{depths}"
        traits = {
            "causal": self.causal,
            f"window {self.window}": self.window,
            f"softcap {self.softcap}": self.softcap,
            f"pages of {self.page_size}": self.page_size,
            "fp8 cache": self.fp8_cache,
        }
        held = [trait for trait, holds in traits.items() if holds]
        return ", ".join([sizes, f"{self.heads} heads on {self.kv_heads}", *held])

    @property
    def target(self) -> Target:
        return runtime.target_for(self.arch or runtime.default_arch())

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"b": self.batch, "h": self.heads, "kv": self.kv_heads, "i": self.queries}
        sizes |= {"j": self.keys, "d": self.head_size, "e": self.value_size}
        if self.page_size:
            entries = ceil_div(self.keys, self.page_size)
            sizes |= {"i": self.batch * self.queries, "j": entries * self.page_size}
            sizes |= {"slot": self.page_size, "page": self.batch * entries, "start": self.batch + 1}
        return sizes

    def plain_command(self) -> Attention:
        rows = ("i", "h") if self.page_size else ("b", "h", "i")
        keys = ("page", "slot", "kv") if self.page_size else ("b", "kv", "j")
        own = dtype(self.dtype)
        cache = self._fp8_type() if self.fp8_cache else own
        score = None
        if self.softcap:
            inner = call("tanh", call("mul", SCORE, node.constant(1 / self.softcap, f32)))
            score = call("mul", node.constant(self.softcap, f32), inner)
        return Attention(
            self._dense("q", own, *rows, "d"),
            self._dense("k", cache, *keys, "d"),
            self._dense("v", cache, *keys, "e"),
            self._dense("out", own, *rows, "e"),
            (self.head_size, self.value_size),
            node.scalar(Scalar("scale", f32)),
            self.causal,
            self.window,
            score=score,
            pages=self._pages() if self.page_size else None,
        )

    def check_sizes(self) -> None:
        AttentionTrial.check_sizes(self.plain_command(), self.sizes)

    def trial(self, kernel: Generated, device: Device) -> AttentionTrial:
        return AttentionTrial(kernel, self.sizes, device, self.softcap)

    def for_checking(self, is_emulated: bool) -> AttentionShape:
        """One that the same kernel takes."""
        if not is_emulated:
            return self
        group = replace(self, heads=self.heads // self.kv_heads)
        cut: dict[str, Any] = {name: min(getattr(group, name), n) for name, n in _CHECKED.items()}
        cut["queries"] = min(cut["queries"], _CHECKED_ROWS // cut["heads"])
        return replace(self, **cut)

    def _dense(self, name: str, type_: DType, *axes: str) -> Tensor:
        is_aligned = type_.bytes_for(self.sizes[axes[-1]]) % 16 == 0
        return Tensor(name, type_, axes, axes[-1], 16 if is_aligned else type_.bits // 8)

    def _pages(self) -> Pages:
        starts = Tensor("starts", i32, ("start",), "start", 4) if self.queries > 1 else None
        table, lengths = (
            Tensor("table", i32, ("b", "j"), "j", 4),
            Tensor("lengths", i32, ("b",), None, 4),
        )
        return Pages(self.page_size, table, lengths, starts)

    def _fp8_type(self) -> DType:
        if not self.target.fp8_types:
            raise UnsupportedError(f"{self.target.name} has no 8-bit floats; leave fp8_cache out")
        return self.target.fp8_types[0]
