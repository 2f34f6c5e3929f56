"""Settings that no file, report or job may hold."""

import os
import re
from collections.abc import Iterable
from typing import Any

from hybrid.runs.config import Field, config_fields

HIDDEN = "(secret)"

_NAMES = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secret|credentials?|(api|access|private|auth)_?key|authorization)(_key)?$"
)
# A language model's `eos_token` is no secret.
_TOKENS = re.compile(r"(?!(.*_)?(bos|eos|pad|mask|unk|sep|cls|start|stop|end)_token)(.*_)?token")
# On the web, a user's name with no password is most often a token.
_PASSWORD_IN_URL = re.compile(r"(?:://[^/@\s:]*:|https?://(?=[^/@\s:]+@))([^/@\s]+)@")
# Hiding a shorter text wherever it occurs would garble messages.
_SHORTEST_HIDDEN = 4


def is_secret(field: Field, value: Any = None) -> bool:
    """Declared so, named so, or a URL with a password in it."""
    return field.secret or (field.kind is str and looks_secret(field.name, str(value)))


def looks_secret(name: str, value: str) -> bool:
    return bool(_NAMES.search(name.lower()) or _TOKENS.fullmatch(name.lower()) or _PASSWORD_IN_URL.search(value))


def variable(field: Field) -> str:
    return f"HYBRID_{field.name.upper()}"


def from_environment(config_type: type) -> dict[str, str]:
    fields = (field for field in config_fields(config_type).values() if field.kind is str or field.secret)
    found = ((field, os.environ.get(variable(field))) for field in fields)
    return {field.name: value for field, value in found if value is not None and is_secret(field, value)}


def secret_values(config: Any) -> list[str]:
    found = []
    for field in config_fields(type(config)).values():
        if (value := getattr(config, field.name)) and is_secret(field, value):
            found += [*map(str, value if field.container else [value]), *_PASSWORD_IN_URL.findall(str(value))]
    return [text for text in found if len(text) >= _SHORTEST_HIDDEN]


def hide(value: Any, secrets: Iterable[str]) -> Any:
    """In text, and in the lists and dicts that hold it."""
    if isinstance(value, dict):
        return {key: hide(part, secrets) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [hide(part, secrets) for part in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, HIDDEN)
    return value
