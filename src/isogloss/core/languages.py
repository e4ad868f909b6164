"""Recognizing the language that a column or a space is named after, with the CLDR names that Babel ships."""

import re
from collections.abc import Sequence
from functools import cache

from isogloss.core.table import match_names

# What may surround the language in "Term [en-US]", "English (UK)", "German translation" or "wiki.de".
DECORATION = re.compile(r"\b(term|word|source|target|translation|text|wiki|cc)s?\b|\d|(?<=\w) ?\(.*\)")


@cache
def _load_codes(locale: str) -> dict[str, str]:
    """Return the language code for each lower-case name in the language `locale`, and for each code."""
    from babel.core import Locale, get_global, localedata  # type: ignore[attr-defined]

    names = dict(Locale(locale if localedata.exists(locale) else "en").languages)
    codes = {code: code for code in names if len(code) == 2}
    codes |= {alias: code for alias, code in get_global("language_aliases").items() if code in codes}
    return codes | {name.lower(): code.partition("_")[0] for code, name in names.items() if len(name) > 3}


def parse_language(label: str, locales: Sequence[str | None] = ()) -> str | None:
    """Return the code of the language that `label` names, in English or in one of the languages `locales`."""
    text = " ".join(re.findall(r"[^\W_]+", DECORATION.sub(" ", label.lower().replace("_", "-"))))
    text = re.sub(r"^(\w{2,3}) (\w\w|han[st]|latn|cyrl)$", r"\1", text)  # a region or a script
    return next(filter(None, (_load_codes(locale).get(text) for locale in ("en", *locales) if locale and text)), None)


def find_space_columns(header: Sequence[str], name: str, names: Sequence[str] = ()) -> list[int]:
    """Return the columns of `header` named after the space `name`, or after its language as any of `names` calls it."""
    if (exact := match_names(header, re.escape(name))) or not header or not (language := parse_language(name)):
        return exact
    locales = [language, *map(parse_language, names)]
    return [index for index, label in enumerate(header) if parse_language(label, locales) == language]
