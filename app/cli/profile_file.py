"""The profile as a YAML file: the keys of `Profile`, and the sections `server:` and `speech:`."""

import codecs
import difflib
import os
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from app.server.config import ServerConfig
from warmtalk.config.limits import Limits
from warmtalk.config.profile import Profile
from warmtalk.errors import InputError
from warmtalk.speech import Voice

_SECTIONS = {"": Profile, "limits": Limits, "server": ServerConfig, "speech": Voice}
_NOTHING = ("", "~", "null", "Null", "NULL")
_LISTS = ("sizes", "loras", "hosts")


class Config(NamedTuple):
    profile: Profile
    serving: ServerConfig
    voice: Voice


def read_profile(path: Path, overrides: dict[str, Any]) -> Config:
    """A path in the file is relative to the file. `overrides` win over its keys."""
    try:
        # Only the structure is YAML's. Types come from the fields, so that 1e2 is a number and `no` can be a name.
        root = yaml.compose(_text(path.read_bytes()), yaml.BaseLoader)
        content = _section(root, "") if root else {}
        _anchor(content, path.absolute().parent)
        serving, voice = ServerConfig.from_text(content.pop("server", {})), Voice.from_text(content.pop("speech", {}))
        content["limits"] = Limits.from_text(content.get("limits", {}))
        profile = Profile.from_text({key: value for key, value in content.items() if key not in overrides})
    except OSError as error:
        raise InputError(f"The profile {path} cannot be read: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"In the profile {path}, {error}") from error
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        where = f" on line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or "it is not text"
        raise InputError(f"The profile {path} is not valid YAML{where}: {problem}.") from error
    return Config(replace(profile, **overrides), serving, voice)


def _text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-le" if data[0] else "utf-16-be")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    # Tabs, and the spaces that come with text copied from a web page.
    return re.sub("[\ufeff\x1a]", "", text).expandtabs(2).replace("\xa0", " ")


def _section(node: yaml.Node, name: str) -> dict[str, Any]:
    known = [field.name for field in fields(_SECTIONS[name])] + ["server", "speech"] * (not name)
    if not isinstance(node, yaml.MappingNode):
        raise InputError(
            f"{name or 'there'} must {'hold' if name else 'be'} keys with values, such as `{known[0]}: …`."
        )
    content: dict[str, Any] = {}
    for key_node, value in node.value:
        line = key_node.start_mark.line + 1
        key = key_node.value.replace("-", "_") if isinstance(key_node, yaml.ScalarNode) else "?"
        if key not in known:
            raise InputError(f"line {line} has the unknown key {f'{name}.{key}'.lstrip('.')}.{_hint(key, known)}")
        if key in content:
            raise InputError(f"line {line} gives {key} a second time.")
        content[key] = _value(value, key)
    return {key: value for key, value in content.items() if value is not None}


def _value(node: yaml.Node, key: str) -> Any:
    if isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NOTHING:
        return None
    if key in _SECTIONS:
        return _section(node, key)
    items = node.value if key in _LISTS and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{key} must be {'a list of plain values' if key in _LISTS else 'a single value'}.")
    return [item.value for item in items] if key in _LISTS else node.value


def _hint(key: str, known: list[str]) -> str:
    for name, kind in _SECTIONS.items():
        if key in (field.name for field in fields(kind)):
            return f" It belongs under `{name}:`." if name else " It belongs at the top, with no indent."
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(key.lower(), known, 1))


def _anchor(content: dict[str, Any], folder: Path) -> None:
    def anchored(path: str) -> str:
        return str(folder / os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises on an unknown ~user)

    for key in content.keys() & {"workspace", "weights"}:
        content[key] = anchored(content[key])
    content["loras"] = [anchored(lora) for lora in content.get("loras", ())]
    if (speech := content.get("speech", {})).get("voice", "").endswith(".onnx") and "url" not in speech:
        speech["voice"] = anchored(speech["voice"])
