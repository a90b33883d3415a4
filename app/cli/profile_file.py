"""The profile as a YAML file: the keys of `Profile`, and the sections `server:` and `speech:`."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from app.server.config import ServerConfig
from warmtalk.config.limits import Limits
from warmtalk.config.options import options_of
from warmtalk.config.profile import Profile, expand_home
from warmtalk.config.weight_files import WeightFiles
from warmtalk.errors import InputError
from warmtalk.speech import Voice
from warmtalk.system.text import decode_text

SECTIONS = {"": Profile, "files": WeightFiles, "limits": Limits, "server": ServerConfig, "speech": Voice}
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


class ProfileFile(NamedTuple):
    profile: Profile
    serving: ServerConfig
    voice: Voice


def read_profile(path: Path, overrides: dict[str, Any]) -> ProfileFile:
    """A path in the file is relative to the file. `overrides` win over its keys."""
    try:
        text = decode_text(path.read_bytes(), path.name)
        # YAML gives only the structure. Types come from the fields, so that 1e2 is a number and `no` can be a name.
        root = yaml.compose(text.replace("\xa0", " ").expandtabs(2), yaml.BaseLoader)
        content = _read_section(root, "") if root else {}
        _make_paths_absolute(content, path.absolute().parent)
        serving, voice = ServerConfig.from_text(content.pop("server", {})), Voice.from_text(content.pop("speech", {}))
        content["files"] = WeightFiles.from_text(content["files"])
        content["limits"] = Limits.from_text(content.get("limits", {}))
        profile = Profile.from_text({key: value for key, value in content.items() if key not in overrides})
    except OSError as error:
        raise InputError(f"The profile {path} cannot be read: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"In the profile {path}, {error}", error.field) from error
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        where = f" on line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or "it is not text"
        raise InputError(f"The profile {path} is not valid YAML{where}: {problem}.") from error
    return ProfileFile(replace(profile, **overrides), serving, voice)


def _read_section(node: yaml.Node, section: str) -> dict[str, Any]:
    """Its keys with their values as text, without those that are null."""
    options = options_of(SECTIONS[section])
    known = [*options] if section else [*options, "server", "speech"]
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{section or 'the top level'} must be keys with values, such as `{known[0]}: …`.")
    content: dict[str, Any] = {}
    for key_node, value in node.value:
        line = key_node.start_mark.line + 1
        key = key_node.value.replace("-", "_") if isinstance(key_node, yaml.ScalarNode) else "?"
        if key not in known:
            raise InputError(f"line {line} has the unknown key {f'{section}.{key}'.lstrip('.')}.{_hint(key, known)}")
        if key in content:
            raise InputError(f"line {line} gives {key} a second time.")
        if isinstance(value, yaml.ScalarNode) and not value.style and value.value in _YAML_NULLS:
            content[key] = None
        elif key in SECTIONS:
            content[key] = _read_section(value, key)
        else:
            content[key] = _read_value(value, key, options[key].repeatable)
    return {key: value for key, value in content.items() if value is not None}


def _read_value(node: yaml.Node, key: str, repeatable: bool) -> str | list[str]:
    items = node.value if repeatable and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{key} must be {'a list of plain values' if repeatable else 'a single value'}.", key)
    return [item.value for item in items] if repeatable else node.value


def _hint(key: str, known: list[str]) -> str:
    for section, kind in SECTIONS.items():
        if key in options_of(kind):
            return f" It belongs under `{section}:`." if section else " It belongs at the top, with no indent."
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(key.lower(), known, 1))


def _make_paths_absolute(content: dict[str, Any], folder: Path) -> None:
    def absolute(path: str) -> str:
        return str(folder / expand_home(path))

    for key, declared in options_of(Profile).items():
        if key in content and declared.value_type is Path:
            content[key] = absolute(content[key])
    content["files"] = {part: absolute(path) for part, path in content.get("files", {}).items()}
    content["loras"] = [absolute(lora) for lora in content.get("loras", ())]
    if "url" not in (speech := content.get("speech", {})):
        speech["voices"] = [absolute(each) if each.endswith(".onnx") else each for each in speech.get("voices", ())]
        if speech.get("voice", "").endswith(".onnx"):
            speech["voice"] = absolute(speech["voice"])
