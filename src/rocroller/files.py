"""Reading and writing users' files: clear errors, and never a half-written output."""

import os
import threading
from pathlib import Path
from typing import Any

from rocroller.errors import Error

StrPath = str | os.PathLike[str]
MAX_YAML_BYTES = 2**21
MAX_YAML_NESTING = 16


def read_bytes(path: StrPath) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {_reason(error)}") from None


def read_text(path: StrPath) -> str:
    """The file's text with a BOM dropped and every line ending as a newline."""
    data = read_bytes(path)
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise Error(f"cannot read {path}: it is not text; save it as UTF-8") from None


def parse_yaml(text: str, origin: object, limit: int = MAX_YAML_BYTES) -> Any:
    """Plain data. Aliases and deep nesting are refused, as a small file could expand without end."""
    import yaml

    if len(text) > limit:
        raise Error(f"{origin} is {len(text):,} bytes of YAML; the limit is {limit:,}")
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > MAX_YAML_NESTING:
                raise Error(f"{origin} has YAML aliases or deep nesting; write it out plainly")
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise Error(f"{origin} is not valid YAML: {' '.join(str(error).split()):.300}") from None


def write(path: StrPath, content: str | bytes) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file or none."""
    data = content.encode() if isinstance(content, str) else content
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        if Path(path).exists() and not Path(path).is_file():  # /dev/stdout, a pipe, a folder
            Path(path).write_bytes(data)
            return
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {path}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()
