"""Reading and writing users' files: clear errors, and never a half-written output."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from rocroller.errors import Error

StrPath = str | os.PathLike[str]
MAX_BYTES = 2**28
MAX_YAML_BYTES = 2**21
MAX_YAML_NESTING = 16
DRAFT = ".rocroller-{}.tmp"
_CHUNK_BYTES = 2**20
_MAX_LINKS = 40  # as in Linux

_Path = TypeVar("_Path", bound=StrPath)


def read_bytes(path: StrPath, limit: int = MAX_BYTES) -> bytes:
    """The whole file. A pipe has no size to ask for, so it is counted as it is read."""
    with failing_to("read", path), open(path, "rb") as file:
        chunks, left = [], limit if os.fstat(file.fileno()).st_size <= limit else -1
        while left >= 0 and (chunk := file.read(_CHUNK_BYTES)):
            chunks.append(chunk)
            left -= len(chunk)
    if left < 0:
        raise Error(f"{path} is over the limit of {limit >> 20:,} MiB; is it the right file?")
    return b"".join(chunks)


def read_text(path: StrPath, errors: str = "strict") -> str:
    """The file's text with a BOM dropped and every line ending as a newline."""
    data = read_bytes(path)
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise Error(f"cannot read {path}: it is not text; save it as UTF-8") from None


def parse_yaml(text: str, origin: object, limit: int = MAX_YAML_BYTES) -> Any:
    """Plain data. Aliases and deep nesting are refused: a small file could expand without end."""
    import yaml

    if len(text) > limit:
        raise Error(f"{origin} is {len(text):,} bytes of YAML; the limit is {limit:,}")
    try:
        depth = 0
        for event in yaml.parse(text, _yaml_loader()):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if isinstance(event, yaml.AliasEvent) or depth > MAX_YAML_NESTING:
                raise Error(f"{origin} has YAML aliases or deep nesting; write it out plainly")
        return yaml.load(text, _yaml_loader())
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise Error(f"{origin} is not valid YAML: {reason:.300}") from None
    except (LookupError, AttributeError, ArithmeticError):  # how PyYAML fails on `!!bool x`
        raise Error(f"{origin} is not valid YAML: a value does not fit its type") from None


def write(path: StrPath, content: str | bytes) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file or none."""
    write_all({path: content})


def write_all(contents: Mapping[_Path, str | bytes]) -> None:
    """Write files that belong together. None is replaced until all are on the disk."""
    drafts: dict[_Path, Path] = {}
    streams: dict[_Path, bytes] = {}
    try:
        for path, content in contents.items():
            data = content.encode(errors="replace") if isinstance(content, str) else content
            with failing_to("write", path):
                if not is_replaceable(path):
                    streams[path] = data
                    continue
                drafts[path] = _real(path).with_name(DRAFT.format(os.urandom(8).hex()))
                drafts[path].write_bytes(data)
                with suppress(OSError):  # there may be no old file
                    drafts[path].chmod(os.stat(path).st_mode)
        for path, data in streams.items():
            _send(path, data)
        try:
            _put_in_place(drafts)
        except KeyboardInterrupt:  # some are new already, so the rest must be too
            _put_in_place(drafts)
            raise
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def is_replaceable(path: StrPath) -> bool:
    """False for a pipe, a device, a folder, and a file that the shell opened for this process."""
    return _descriptor(path) is None and (os.path.isfile(path) or not os.path.exists(path))


def announce(line: str, path: StrPath) -> None:
    """Says that `path` was written. The line must not follow the content into /dev/stdout."""
    print(line, file=sys.stdout if is_replaceable(path) else sys.stderr, flush=True)


def make_folder(folder: StrPath) -> None:
    with failing_to("make the folder", folder):
        Path(folder).mkdir(parents=True, exist_ok=True)


@contextmanager
def failing_to(action: str, path: StrPath) -> Iterator[None]:
    """Turns the system's refusal into an Error that names the file."""
    try:
        yield
    except (OSError, ValueError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise Error(f"cannot {action} {path}: {reason.lower()}") from None


def _descriptor(path: StrPath) -> int | None:
    """N, if `path` is /dev/fd/N or leads there by links, as /dev/stdout does."""
    for _ in range(_MAX_LINKS):
        folder, name = os.path.split(path)
        if name.isdecimal() and _real(folder) == _real("/dev/fd"):
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


def _send(path: StrPath, data: bytes) -> None:
    """Opening a descriptor's file again would empty it, and lose the shell's place in it."""
    descriptor = _descriptor(path)
    with failing_to("write", path):
        for printed in filter(None, (sys.stdout, sys.stderr)):
            printed.flush()
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            stream.write(data)


def _put_in_place(drafts: Mapping[_Path, Path]) -> None:
    for path, draft in drafts.items():
        if draft.exists():
            with failing_to("write", path):
                draft.replace(_real(path))


def _real(path: StrPath) -> Path:
    """A link stays, and what it points to is replaced."""
    return Path(os.path.realpath(path))


@functools.cache
def _yaml_loader() -> Any:
    """PyYAML's safe loader, less its silent misreads: 064 as 52, and a key that is repeated."""
    import yaml

    def whole(loader: Any, node: Any) -> int | str:
        with suppress(ValueError):
            return int(node.value, 16 if "x" in node.value else 10)
        return str(node.value)

    def mapping(loader: Any, node: Any) -> dict[Any, Any]:
        found, seen = loader.construct_mapping(node, deep=True), set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return found

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor("tag:yaml.org,2002:int", whole)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    return loader
