"""`InputError`, the one exception that callers are expected to handle, and helpers that construct it."""

import difflib
import importlib
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType

GENSIM_ADVICE = (
    "PyPI has no build of it for this Python. Install isogloss in an environment made by: "
    "micromamba create -n isogloss -c conda-forge python=3.14 gensim pip"
)


class InputError(ValueError):
    """A file, word or setting is invalid. The message names the input and the cause."""


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return an `InputError` for a `name` of this `kind` (such as "device") that is not in `valid_names`."""
    choices = list(valid_names)
    hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, choices, n=1))
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import and return `module`, or raise an `InputError` that says how to install the package extra `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = GENSIM_ADVICE if extra == "gensim" else f"In the isogloss checkout, run: pip install '.[{extra}]'"
        raise InputError(
            f"Cannot import the optional package {module.partition('.')[0]} ({error}). {advice}"
        ) from error


def check_count(name: str, count: object, minimum: int = 0) -> int:
    """Return `count` as an int. Raise `InputError` for the parameter `name` unless it is an integer >= `minimum`."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < minimum:
        raise InputError(f"{name} must be an integer >= {minimum}, got {count!r}.")
    return int(count)
