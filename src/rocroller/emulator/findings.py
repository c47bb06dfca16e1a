"""Where the sanitizers leave what they find during a run."""

from rocroller.emulator.launch import Dispatch
from rocroller.emulator.report import Finding, Report, Site


class Findings:
    """Collects the sanitizers' findings into a report, one for each kind and pair of places."""

    def __init__(self, launch: Dispatch, report: Report, sanitize: bool) -> None:
        self._launch, self._report, self.sanitize = launch, report, sanitize
        self._seen: dict[tuple[str, int, int | None], Finding] = {}

    def site(self, address: int) -> Site:
        return self._launch.program.site(address)

    def add(
        self, kind: str, address: int, wave: int, message: str, other: int | None = None
    ) -> None:
        """`{other}` in the message stands for the instruction at the address `other`."""
        if not self.sanitize and kind != "bounds":
            return
        if known := self._seen.get((kind, address, other)):
            known.count += 1
            return
        second = None if other is None else self.site(other)
        message = message.replace("{other}", str(second))
        finding = Finding(kind, message, self.site(address), self._launch.wave(wave), second)
        finding.kernel = self._launch.kernel.name
        self._seen[kind, address, other] = finding
        self._report.findings.append(finding)

    def withdraw(self, kind: str, address: int, other: int) -> None:
        """Take back a finding that later instructions have shown to be harmless."""
        if finding := self._seen.pop((kind, address, other), None):
            self._report.findings.remove(finding)
