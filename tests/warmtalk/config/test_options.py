"""A field declared with `option` is validated, described and parsed from text with no further code."""

import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, replace
from pathlib import Path

import pytest

from warmtalk import InputError, Limits, Profile, Settings
from warmtalk.config.geometry import Size
from warmtalk.config.options import Validated, option, options_of
from warmtalk.config.settings import FORM_OPTIONS, format_settings, parse_settings


@pytest.mark.parametrize(
    "kind, values, message",
    [
        (Settings, {"steps": 0}, "steps must be a whole number from 1 to 100, not 0."),
        (Settings, {"steps": "4"}, "steps must be a whole number from 1 to 100, not '4'."),
        (Settings, {"steps": 4.0}, "steps must be a whole number from 1 to 100, not 4.0."),
        (Settings, {"shift": True}, "shift must be a number from 0.1 to 100, not True."),
        (Settings, {"shift": float("nan")}, "shift must be a number from 0.1 to 100, not nan."),
        (Settings, {"seed": 2**63}, f"seed must be a whole number from 0 to {2**63 - 1}, or random, not {2**63}."),
        (Settings, {"preset": "best"}, "preset must be one of fast, draft, standard, expressive, not 'best'."),
        (Settings, {"prompt": 5}, "prompt must be text, not 5."),
        (Settings, {"window": 80}, "window must be one more than a multiple of 4, such as 9 or 81, not 80."),
        (Settings, {"size": "8x8"}, "size must have sides that are multiples of 16, from 16 to 2048, not 8x8."),
        (Settings, {"apg_momentum": 0}, "apg_momentum has no effect unless apg is on."),
        (Profile, {"gpu_memory_gb": 0}, "gpu_memory_gb must be a number of at least 1, not 0."),
        (Profile, {"sizes": "48x32"}, "sizes must be a list, each item text, not '48x32'."),
        (Profile, {"gpus": True}, "gpus must be a whole number, not True."),
        (Limits, {"upload_gb": 0}, "upload_gb must be a number from 1e-06 to 1000000, not 0."),
    ],
)
def test_an_error_is_one_sentence_and_names_its_field(kind, values, message):
    with pytest.raises(InputError) as raised:
        kind(**values)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (str(error), [error.field]) == (message, list(values))


def test_they_are_ordinary_frozen_dataclasses():
    profile = Profile(weights="~/w", sizes=["48x32"], loras=[Path("a.pt")])
    assert (profile.weights, profile.sizes, profile.loras) == (Path.home() / "w", ("48x32",), ("a.pt",))
    assert len({profile, replace(profile), pickle.loads(pickle.dumps(profile))}) == 1
    resolved = Settings(shift=3).resolved(profile, Size(3, 2))
    assert type(resolved)(**asdict(resolved)) == resolved
    with pytest.raises(InputError, match="steps"):
        replace(resolved, steps=0)
    with pytest.raises(FrozenInstanceError):
        profile.tiny = True


def test_settings_survive_a_form():
    settings = Settings(prompt="Zwei\nZeilen, é", seed=2**63 - 1, apg=True, text_guidance=2.5, size="16:9")
    assert parse_settings(format_settings(settings) | {"steps": "", "shift": None}) == settings
    assert format_settings(Settings()) == {}


@pytest.mark.parametrize("name, text", [("sed", "1"), ("seed", "many"), ("apg", "maybe"), ("prompt", "a" * 20_001)])
def test_a_bad_field_of_a_form_is_named(name, text):
    with pytest.raises(InputError, match=name) as raised:
        parse_settings({name: text})
    assert raised.value.field == name


def test_a_repeatable_setting_has_an_item_on_each_line(monkeypatch):
    @dataclass(frozen=True)
    class WithCuts(Validated):
        cuts: tuple[float, ...] = option((), "Where to cut.", minimum=0)

    monkeypatch.setattr("warmtalk.config.settings.Settings", WithCuts)
    monkeypatch.setattr("warmtalk.config.settings.FORM_OPTIONS", options_of(WithCuts))
    assert parse_settings({"cuts": "1.5\r\n\r\n2"}) == parse_settings({"cuts": ["1.5", 2]}) == WithCuts((1.5, 2))
    assert format_settings(WithCuts((1.5, 2))) == {"cuts": "1.5\n2.0"}
    with pytest.raises(InputError, match="each item a number of at least 0"):
        parse_settings({"cuts": "1\n-1"})


def test_every_default_is_valid():
    """Construction skips a value that is the default."""
    for declared in (*FORM_OPTIONS.values(), *options_of(Profile).values(), *options_of(Limits).values()):
        assert declared.validate(declared.default) == declared.default
