"""Shows what the emulator found beside the lines of the file that it came from."""

from rocroller import toolchain
from rocroller.emulator.report import Finding, Site


class Source:
    """With `text`, the code object must have been assembled from it with `line_info`."""

    def __init__(self, file: str, code_object: bytes, text: str = "") -> None:
        self._file, self._lines = file, text.split("\n")
        self._numbers = toolchain.source_lines(code_object) if text else {}

    def place(self, site: Site) -> str:
        number = self._numbers.get(site.address)
        return f"{self._file}:{number}" if number else f"{self._file}:{site.address:#x}"

    def quoted(self, site: Site) -> str:
        number = self._numbers.get(site.address, 0)
        if 0 < number <= len(self._lines):
            return f"{number:>8} | {self._lines[number - 1].strip()}"
        return f"{site.address:>#8x} | {site.text}"

    def explained(self, finding: Finding) -> str:
        """A line as compilers print it, then the one or two instructions."""
        own, other = finding.instruction, finding.other or finding.instruction
        message = finding.message.replace(str(other), self.place(other))
        times = f" ({finding.count} times)" if finding.count > 1 else ""
        head = f"{self.place(own)}: {finding.kind}: {finding.wave}: {message}{times}"
        return "\n".join([head, *map(self.quoted, sorted({own, other}))])
