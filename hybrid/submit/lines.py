"""A job has one log, which must be text. Each line that we write there says which stream it belongs to.

err| run folder: runs/a
out| s SATISFIABLE
out= "a line with a \\r in it, or with bytes that are not UTF-8, or with no end"
job= {"exit": 0}
"""

import json
import re
from typing import Any, Literal

Stream = Literal["out", "err", "job", "tar"]

_TAGGED = re.compile(r"(out|err|job|tar)([|=]) (.*)", re.DOTALL)


def encode(stream: Stream, content: bytes | dict[str, Any]) -> bytes:
    if isinstance(content, dict):
        return f"{stream}= {json.dumps(content)}\n".encode()
    text = content.decode(errors="surrogateescape")
    if text.endswith("\n") and text[:-1].isprintable():
        return f"{stream}| {text}".encode()
    return f"{stream}= {json.dumps(text)}\n".encode()


def decode(line: str) -> tuple[str | None, Any]:
    """The stream and the content. The stream is None for a line of Ray's, the shell's or Python's."""
    if not (match := _TAGGED.fullmatch(line)):
        return None, line
    stream, form, rest = match.groups()
    try:
        content = json.loads(rest) if form == "=" else f"{rest}\n"
        if stream != "job" and isinstance(content, str):
            return stream, content.encode(errors="surrogateescape")
        if stream == "job" and isinstance(content, dict):
            return stream, content
    except ValueError:
        pass  # The job was killed within the line.
    return None, line
