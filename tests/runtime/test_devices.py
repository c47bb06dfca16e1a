"""Which of the machine's GPUs is used, and what is known of it."""

import rocroller as rr
from rocroller import runtime
from rocroller.runtime import devices, hip
from rocroller.target import lookup


def test_compute_units_agree_with_the_records():
    """HIP reports these counts for an RX 7900 XTX and an MI300X."""
    assert hip.compute_units("gfx1100", 48) == lookup("gfx1100").compute_units
    assert hip.compute_units("gfx942:sramecc+:xnack-", 304) == lookup("gfx942").compute_units


def test_a_gpu_without_a_record_is_named_until_a_file_adds_one(monkeypatch, tmp_path, capsys):
    gpu = hip.HipGpu(0, "RX 7800 XT", "gfx1101", 60)
    monkeypatch.setattr(devices, "_found", {"hip": [gpu], "cuda": "not looked for"})
    monkeypatch.setattr(hip, "current", lambda: 0)
    monkeypatch.delenv("ROCROLLER_EMULATE")
    assert runtime.local_gpu() is None
    assert "gfx1101) has no target record" in capsys.readouterr().err
    (path := tmp_path / "chips.yaml").write_text("targets: {gfx1101: {like: gfx1100}}")
    with rr.settings.override(architecture_file=str(path)):
        assert runtime.default_arch() == "gfx1101"
