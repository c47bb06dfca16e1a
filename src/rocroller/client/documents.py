"""The client's YAML files: solutions, problems and results, flat or nested."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from rocroller import files
from rocroller.client import options as table
from rocroller.client.flag_readers import boolean
from rocroller.client.options import DEFAULTS, PROBLEM, TUNING, TYPES, Options
from rocroller.errors import Error
from rocroller.formats import Format
from rocroller.target import lookup

FORMAT = Format()
_TYPE_KEYS = (
    "trans_A trans_B type_A type_B type_C type_D type_acc scale_A scaleType_A scale_B scaleType_B "
    "scaleBlockSize"
).split()
_SOLUTION_KEYS = [
    *"mac_m mac_n mac_k wave_m wave_n wave_k wave_b workgroup_size_x workgroup_size_y".split(),
    *"workgroupMapping workgroupRemapXCC workgroupRemapXCCValue unroll_x unroll_y".split(),
    *"loadLDS_A loadLDS_B storeLDS_D direct2LDS_A direct2LDS_B prefetch prefetchInFlight".split(),
    *"prefetchLDSFactor prefetchMixMemOps betaInFma scheduler match_memory_access".split(),
    *_TYPE_KEYS,
    *"loadLDSScale_A loadLDSScale_B swizzleScale prefetchScale streamK streamKTwoTile".split(),
]
_SOLUTION_SPELLINGS = {"match_memory_access": "matchMemoryAccess"}
_SOLUTION_SPELLINGS |= {f"loadLDSScale_{x}": f"loadScaleLDS_{x}" for x in "AB"}
_PROBLEM_KEYS = ("M", "N", "K", "alpha", "beta")
_MAPPING = ("workgroupMappingDim", "workgroupMappingValue")
_LATER_TYPE_KEYS = ["scaleSkipPermlane", "pretileA", "pretileB", "xf32"]
_LATER_TYPE_KEYS += [f"{key}_{x}" for key in ("scaleBlock", "transScale", "zeroType") for x in "AB"]
_RETIRED = {  # the nested layout has `_later_spellings` instead
    *"workgroupMapping storeLDS_D streamKTwoTile streamKTwoTileDPFirst".split(),
    *map("".join, itertools.product(("load", "direct2"), ("LDS_", "LDSScale_"), "AB")),
}
_SECTIONS = ("types", "problem", "solution", "benchmark")
# What a result file has besides options, so that one can be given as a config.
_OUTCOMES = {
    *"client resultType device numWarmUp numOuter numInner kernelGenerate kernelAssemble".split(),
    *"kernelExecute checked correct rnorm timing calibrated".split(),
    *"sgprCount vgprCount agprCount ldsBytes".split(),
}


def solution_text(options: Options) -> str:
    body = _solution(options, nested=options["yamlLayout"] == "nested")
    spelled = {_SOLUTION_SPELLINGS.get(key, key): value for key, value in body.items()}
    return _dump({"architecture": _architecture(options["arch"]), **spelled, "version": _version()})


def problem_text(options: Options) -> str:
    return _dump({**_problem(options), "numWGs": options["numWGs"], "version": _version()})


def result_text(options: Options, outcome: Mapping[str, Any], resources: Mapping[str, int]) -> str:
    """The flat layout has only the original's keys when a GPU ran one of the original's kernels."""
    run = {"numWGs": options["numWGs"], "numWarmUp": options["num_warmup"]}
    run |= {"numOuter": options["num_outer"], "numInner": options["num_inner"], **outcome}
    nested = options["yamlLayout"] == "nested"
    solution = _solution(options, nested)
    del solution["match_memory_access"]
    if not nested:
        head = {"client": "GEMMv00", "device": options["device"]}
        return _dump(head | _problem(options) | solution | run)
    problem = _problem(options) | {"types": dict(solution["types"])}
    solution = {"architecture": _architecture(options["arch"]), **solution, "version": _version()}
    benchmark = {"device": options["device"], **run, **resources}
    return _dump(
        {"resultType": "GEMM", "problem": problem, "solution": solution, "benchmark": benchmark}
    )


def read(path: str) -> Options:
    return parse(files.read_text(path), path)


def parse(text: str, path: str) -> Options:
    """The options that a file sets, in any of the layouts."""
    document = files.parse_yaml(text, path)
    if not isinstance(document, dict) or not document:
        raise Error(f"{path} holds no keys; write a file to start from with `example X.yaml`")
    found: Options = {}
    for key, value in _flattened(_migrated(document, path)):
        try:
            found |= _entry(key, value, path)
        except ValueError as wanted:
            raise Error(f"{path}: {key} cannot be {value!r:.60}; give {wanted}") from None
    return found


def _version() -> str:
    return f"rocroller/{FORMAT.version}"


def _migrated(document: Mapping[Any, Any], path: str) -> Mapping[Any, Any]:
    """The original's files have its git revision for a version, or none, and count as the first."""
    stated = {key.lower(): str(value) for key, value in _flattened(document)}.get("version", "")
    ours = re.fullmatch(r"rocroller/(\d+)", stated)
    return FORMAT.migrated(document, ours[1] if ours else 1, path)


def _entry(key: str, value: Any, path: str) -> Options:
    if key.lower() == "architecture":
        return _arch(value)
    if key.lower() == "version":
        return {}
    if key in _OUTCOMES or key.startswith("scaleShuffleTile"):  # that follows from --sts
        return {}
    if key.startswith("scalePreTile"):
        return {"pretileScale": True} if value else {}
    option = table.find(key)
    if option is None or option.group not in (PROBLEM, TYPES, TUNING):
        raise Error(f"{path} has the unknown key {key!r:.60}; remove it or check its spelling")
    return {} if value is None else table.assigned(option, value)


def _flattened(document: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if str(key).lower() in _SECTIONS and isinstance(value, dict):
            yield from _flattened(value)
        else:
            yield str(key), value


def _arch(value: Any) -> Options:
    fields = (
        {str(k).lower(): v for k, v in value.items()}
        if isinstance(value, dict)
        else {"archstring": value}
    )
    name = str(fields.get("archstring", "gfxunknown"))
    features = [
        f"{feature}+" for feature in ("sramecc", "xnack") if boolean(fields.get(feature, False))
    ]
    return {} if name.lower() == "gfxunknown" else {"arch": ":".join([name, *features])}


def _architecture(arch: str) -> dict[str, Any]:
    target = lookup(arch)
    has = {name.capitalize(): f"{name}+" in target.features for name in ("xnack", "sramecc")}
    return {"ArchString": target.name, **has}


def _changed(options: Options, *groups: str) -> Options:
    return {k: v for k, v in table.in_groups(options, *groups).items() if v != DEFAULTS[k]}


def _problem(options: Options) -> Options:
    more = {k: v for k, v in _changed(options, PROBLEM).items() if k != "numWGs"}
    return {key: options[key] for key in _PROBLEM_KEYS} | more


def _solution(options: Options, nested: bool) -> Options:
    """The original's keys, then those of ours that say something."""
    mapping = [options[key] for key in _MAPPING]
    body = {key: mapping if key == "workgroupMapping" else options[key] for key in _SOLUTION_KEYS}
    more = _changed(options, TYPES, TUNING).items()
    body |= {key: value for key, value in more if key not in ("arch", *_MAPPING)}
    if nested:
        body = {key: value for key, value in body.items() if key not in _RETIRED}
        types = [key for key in (*_TYPE_KEYS, *_LATER_TYPE_KEYS) if key in body]
        body |= _later_spellings(options) | {"types": {key: body.pop(key) for key in types}}
    return body


def _later_spellings(options: Options) -> Options:
    """The choices that took the place of the original's switches."""
    paths = {uses: name for name, uses in reversed(table.LOAD_PATHS.items())}
    spelled = {key: options[key] for key in _MAPPING}
    for x, scale in itertools.product("AB", ("", "Scale")):
        tensor = options[f"tensor2LDS{scale}_{x}"]
        direct = options[f"direct2LDS{scale}_{x}"] and not tensor
        through = options[f"loadLDS{scale}_{x}"] or direct or tensor
        spelled[f"load{scale}_{x}"] = paths[through, direct, tensor]
    return spelled | {
        "store": f"VGPRToGlobalMemory{'ViaLDS' if options['storeLDS_D'] else ''}WithBuffer",
        "streamK": table.stream_k_mode(options),
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))
for _sequence in (list, tuple):
    _Dumper.add_representer(
        _sequence, lambda d, v: d.represent_sequence("tag:yaml.org,2002:seq", v, True)
    )


def _dump(document: Mapping[str, Any]) -> str:
    return yaml.dump(
        dict(document), Dumper=_Dumper, sort_keys=False, explicit_start=True, explicit_end=True
    )
