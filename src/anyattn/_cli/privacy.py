"""Takes the user's name and home folder out of a report that is meant to be published."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
from typing import Any


def scrubbed(value: Any) -> Any:
    """A text, or the texts in nested lists and dicts."""
    if isinstance(value, dict):
        return {key: scrubbed(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [scrubbed(each) for each in value]
    return _text(value) if isinstance(value, str) else value


def _text(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/\\")
    names = {os.path.basename(home)}
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    for folder in (os.path.realpath(home), home) if home else ():
        text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?![\w-])", "~", text, flags=re.IGNORECASE)
    for name in filter(None, names):  # only in paths: a user may be called "nvidia"
        inside = rf"([/\\](?:\S*?[/\\_.-])??){re.escape(name)}(?![^\W_])"
        text = re.sub(inside, r"\1<user>", text, flags=re.IGNORECASE)
    return text
