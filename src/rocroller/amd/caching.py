"""The cache controls of an access, as LLVM's AMDGPUUsage gives them for each family.

Those of an agent-scope atomic load and store take one workgroup's stores to another's loads. They
pass every cache that is not common to the device, so none has to be written back or invalidated
whole. Those of a nontemporal load tell the caches not to keep its lines.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

Caching: TypeAlias = Literal["plain", "coherent", "nontemporal"]


class CacheControl(NamedTuple):
    modifiers: str = ""
    bits: int = 0  # the same, as the last operand of LLVM's buffer intrinsics


_PLAIN = CacheControl()


class CacheControls(NamedTuple):
    coherent_load: CacheControl
    coherent_store: CacheControl
    nontemporal_load: CacheControl

    def load(self, caching: Caching) -> CacheControl:
        special = {"coherent": self.coherent_load, "nontemporal": self.nontemporal_load}
        return special.get(caching, _PLAIN)

    def store(self, coherent: bool) -> CacheControl:
        return self.coherent_store if coherent else _PLAIN


_GLC, _SC1 = CacheControl("glc", 1), CacheControl("sc1", 16)
_DEVICE = CacheControl("scope:SCOPE_DEV", 16)
_CDNA1 = CacheControls(_GLC, _PLAIN, CacheControl("glc slc", 3))
_CDNA3 = CacheControls(_SC1, _SC1, CacheControl("nt", 2))
_RDNA1 = CacheControls(CacheControl("glc dlc", 5), _PLAIN, CacheControl("slc", 2))
_GFX12 = CacheControls(_DEVICE, _DEVICE, CacheControl("th:TH_LOAD_NT", 1))

CACHE_CONTROLS = {
    "cdna1": _CDNA1,
    "cdna2": _CDNA1,
    "cdna3": _CDNA3,
    "cdna4": _CDNA3,
    "rdna1": _RDNA1,
    "rdna2": _RDNA1,
    "rdna3": CacheControls(_GLC, _PLAIN, CacheControl("slc dlc", 6)),
    "rdna4": _GFX12,
    "gfx125x": _GFX12,
}
