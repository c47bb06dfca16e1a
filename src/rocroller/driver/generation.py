"""Getting a kernel: from the disk cache, or from the generator with any files asked for."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from rocroller import logs, settings, trace
from rocroller.command import AnyCommand, serialize
from rocroller.driver import backends, cache, dumps
from rocroller.errors import internal_checks
from rocroller.generated import Generated
from rocroller.solution import Solution
from rocroller.target import Target, lookup


def build(
    command: AnyCommand,
    solution: Solution,
    arch: Target | str,
    name: str = "kernel",
    backend: str | None = None,
    cached: bool = True,
) -> Generated:
    """`backends.generate`, with the disk cache before it and `dumps.write` after."""
    for text in settings.review():
        logs.notice(text)
    watched = dumps.are_wanted()  # a kernel from the cache has no generation to watch
    own_record = isinstance(arch, Target) or settings.get("architecture_file")
    key = None
    if cached and settings.get("cache") and not watched and not own_record:
        with trace.range("cache"):
            request = [serialize.to_data(command), solution.to_dict(), lookup(arch).arch]
            key = cache.key([*request, name, backend])
            if found := cache.fetch(key):
                return found
    with internal_checks(), _without_collections():
        generated = backends.generate(command, solution, arch, name, backend)
    if watched:
        generated = dumps.write(generated)
    if key and generated.code_object:
        cache.store(key, generated)
    return generated


@contextmanager
def _without_collections() -> Iterator[None]:
    """A kernel's many small objects live until it is done, so a collection would free nothing.

    They would also grow old, and so bring on collections of the whole process.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
