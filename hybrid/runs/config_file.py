"""Configs as YAML. The copy in a run folder is itself valid for `--config`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import yaml

from hybrid.buckets.urls import named
from hybrid.errors import UsageError
from hybrid.runs.config import ONE_RUN, config_fields, unknown_setting
from hybrid.runs.secrets import is_secret
from hybrid.textio import read_blocks

_MOST_BYTES = 16 << 20
# PyYAML takes neither a tab nor a web page's no-break space after a key or at the end of a line.
_BLANKS = re.compile(r"(?<=:)[\t\xa0]+|(?<![\t\xa0 ])[\t\xa0 ]+(?=\r?$|#)", re.MULTILINE)


def config_text(config: Any) -> str:
    given = ((field, getattr(config, name)) for name, field in config_fields(type(config)).items())
    values = {
        field.name: simple(value) for field, value in given if not (is_secret(field, value) or field.common in ONE_RUN)
    }
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def simple(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [simple(entry) for entry in value]
    if dataclasses.is_dataclass(value) or not isinstance(value, int | float | None):
        return named(value) if isinstance(value, Path) else str(value)
    return value


def read_config(path: Path, config_type: type) -> dict[str, Any]:
    """The settings in a file, converted to their fields' types."""
    try:
        # Nodes keep their line and their text as typed, so that "no" and "010" mean what the field's type says.
        root = yaml.compose(_BLANKS.sub(lambda blanks: " " * len(blanks[0]), _read_text(path)), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f'{path}, line {root.start_mark.line + 1}: expected lines of "setting: value"')
    fields = config_fields(config_type)
    values, size = {}, 0
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        name = str(_scalar(key, place)).replace("-", "_")
        if name not in fields:
            raise UsageError(f"{place}: {unknown_setting(name, fields)}")
        if name in values:
            raise UsageError(f'{place}: "{name}" is set twice')
        is_list = isinstance(node, yaml.SequenceNode)
        value = [_scalar(entry, place) for entry in node.value] if is_list else _scalar(node, place)
        size += sum(len(text or "") for text in (value if isinstance(value, list) else [value]))
        if size > _MOST_BYTES:
            raise UsageError(f"{place}: with its aliases written out, the file is over {_MOST_BYTES >> 20} MiB")
        values[name] = fields[name].convert(value, f"{place}: {name}")
    return values


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _scalar(node: yaml.Node, place: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError(f"{place}: a setting takes one value or a list of values, not nested ones")
    if node.tag.endswith(":float") and len(node.value) < 10:
        return str(node.value).lower().replace(".inf", "inf")
    return None if _is_null(node) else str(node.value)


def _read_text(path: Path) -> str:
    text = "".join(read_blocks(path, _MOST_BYTES))
    # A setting is often a path, and one with a letter replaced names another file.
    if (place := text.find("\ufffd")) >= 0:
        raise UsageError(f"{path}, line {text.count(chr(10), 0, place) + 1}: not UTF-8 text; save the file as UTF-8")
    return text
