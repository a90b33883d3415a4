"""How a configurable value is declared: once, as a field of a frozen dataclass.

    steps: int | None = option(None, "Denoising steps for each window.", minimum=1, maximum=100)

Validation, the command's flags, the HTTP fields, the page's form and the profile's keys all derive from that line.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union, cast, get_args, get_origin, get_type_hints

from warmtalk.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter


@dataclass(frozen=True, kw_only=True)
class Option:
    """All that a flag, a form or a validator needs to know about one field."""

    default: Any
    help: str
    minimum: float | None = None
    maximum: float | None = None
    check: Callable[[Any], object] | None = None  # a further rule for each value, which raises InputError
    when_unset: str = ""  # what a default of None stands for, such as "the preset's"
    group: str = ""  # its heading in --help and in a form
    metavar: str = ""
    has_flag: bool = True
    label: str = ""  # in a form; by default from the name
    flag: str = ""  # by default from the name

    # Read from the dataclass.
    name: str = ""
    annotation: Any = None

    @property
    def repeatable(self) -> bool:
        return get_origin(self.annotation) is tuple

    @cached_property
    def value_type(self) -> Any:
        """The type of one value: the annotation without its `| None` or `tuple[..., ...]`."""
        if get_origin(self.annotation) in (tuple, Union, UnionType):
            return next(each for each in get_args(self.annotation) if each is not NoneType)
        return self.annotation

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    @property
    def words(self) -> tuple[str, ...]:
        """The words that are accepted in place of a number, as in `int | Literal["random"]`."""
        others = get_args(self.annotation)[1:]
        return tuple(word for other in others if get_origin(other) is Literal for word in get_args(other))

    @property
    def default_text(self) -> str:
        """The default as help and placeholders show it. Empty if there is nothing to say."""
        if self.default in (None, ()):
            return self.when_unset
        if self.value_type is bool:
            return str(self.default).lower()
        return f"{self.default:g}" if self.value_type is float else str(self.default)

    @property
    def expected(self) -> str:
        """What a valid value is, as the end of "steps must be ..."."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        names = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        kind = names.get(self.value_type) or f"a {self.value_type.__name__}"
        if self.maximum is not None:
            kind += f" from {self.minimum} to {self.maximum}"
        elif self.minimum is not None:
            kind += f" of at least {self.minimum}"
        kind = ", or ".join([kind, *self.words])
        return f"a list, each item {kind}" if self.repeatable else kind

    def validate(self, value: Any, *, from_text: bool = False) -> Any:
        """The value in its declared type. Only `from_text` may a number be a string."""
        from pydantic import ValidationError

        if isinstance(value, str):
            word = "-".join(value.lower().split())  # Draft, or In turn
            if word in self.words or (from_text and word in self.choices):
                return word
        is_number = self.value_type in (int, float) and not self.repeatable
        try:
            valid = self._adapter.validate_python(value, strict=is_number and not from_text)
            if self.check and valid is not None:
                for each in valid if self.repeatable else [valid]:
                    self.check(each)
        except ValidationError as error:
            raise InputError(f"{self.name} must be {self.expected}, not {value!r:.80}.", self.name) from error
        except InputError as error:
            raise InputError(str(error), self.name) from error
        return valid

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any]":
        from pydantic import Field, TypeAdapter  # on first use, since `warmtalk --help` validates nothing

        item: Any = Annotated[self.value_type, Field(ge=self.minimum, le=self.maximum)]
        return TypeAdapter(tuple[item, ...] if self.repeatable else item | None if self.default is None else item)


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a field of a `Validated` dataclass. `details` are fields of `Option`."""
    return field(default=default, metadata={"option": Option(default=default, help=help, **details)})


@cache
def options_of(kind: type) -> dict[str, Option]:
    """A `Validated` dataclass's options by name, in the order declared."""
    annotations, options = get_type_hints(kind), {}
    for each in fields(kind):
        name, declared = each.name, each.metadata["option"]
        label = declared.label or name.replace("_", " ").capitalize()
        flag = declared.flag or f"--{name.replace('_', '-')}"
        options[name] = replace(declared, name=name, annotation=annotations[name], label=label, flag=flag)
    return options


class Validated:
    """The base of a frozen dataclass whose fields are all `option`s. Construction raises `InputError`.

    A rule that involves several fields goes into the subclass's `__post_init__`, after the call to this one.
    """

    def __post_init__(self) -> None:
        for name, declared in options_of(cast(type, type(self))).items():
            if (value := getattr(self, name)) is not declared.default:
                object.__setattr__(self, name, declared.validate(value))

    @classmethod
    def from_text(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but numbers and booleans may be strings. Each key must be a field."""
        options = options_of(cast(type, cls))
        return cls(**{name: options[name].validate(value, from_text=True) for name, value in values.items()})
