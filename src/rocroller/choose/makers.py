"""Each maker has its own rules, in a folder that is imported only when one of its chips is used."""

from importlib import import_module
from types import ModuleType

from rocroller.target import Target


def rules_of(target: Target, subject: str) -> ModuleType:
    return import_module(f"rocroller.choose.{target.maker}.{subject}")
