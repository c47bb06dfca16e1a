"""Prints what ROCm's code object manager finds of the kernel `k` in the standard input.

It is a script, since comgr brings an LLVM that must not meet the others of a test's process.
"""

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint64

EXECUTABLE = 8  # AMD_COMGR_DATA_KIND_EXECUTABLE
SYMBOL_SIZE = 3  # AMD_COMGR_SYMBOL_INFO_SIZE


class Comgr:
    """Each of its handles is one 64-bit word."""

    def __init__(self, path, code_object):
        self._library, self._data = ctypes.CDLL(path), c_uint64()
        self._call("create_data", EXECUTABLE, byref(self._data))
        self._call("set_data", self._data, c_size_t(len(code_object)), code_object)

    def isa(self):
        return self._text("get_data_isa_name", self._data)

    def of_kernel(self, key):
        root = self._word("get_data_metadata", self._data)
        kernels = self._word("metadata_lookup", root, b"amdhsa.kernels")
        first = self._word("index_list_metadata", kernels, c_size_t(0))
        return self._text("get_metadata_string", self._word("metadata_lookup", first, key.encode()))

    def size_of(self, name):
        symbol = self._word("symbol_lookup", self._data, name.encode())
        return self._word("symbol_get_info", symbol, SYMBOL_SIZE).value

    def _word(self, function, *args):
        result = c_uint64()
        self._call(function, *args, byref(result))
        return result

    def _text(self, function, handle):
        size = c_size_t()
        self._call(function, handle, byref(size), None)
        text = ctypes.create_string_buffer(size.value)
        self._call(function, handle, byref(size), text)
        return text.value.decode()

    def _call(self, function, *args):
        assert getattr(self._library, f"amd_comgr_{function}")(*args) == 0, function


if __name__ == "__main__":
    comgr = Comgr(sys.argv[1], sys.stdin.buffer.read())
    symbol = comgr.of_kernel(".symbol")
    print(comgr.isa(), symbol, comgr.size_of(symbol), comgr.of_kernel(".kernarg_segment_size"))
