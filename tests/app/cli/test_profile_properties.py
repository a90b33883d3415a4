"""Whatever a profile's file holds, reading it gives a usable profile or an InputError that names the file."""

from dataclasses import fields

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from app.cli.profile_file import read_profile
from app.server.config import ServerConfig
from warmtalk import InputError, Limits, Profile, Settings
from warmtalk.config.settings import Size
from warmtalk.speech import Voice

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

words = st.sampled_from(
    ["fp8", "48x32", "16:9", "a.pt:0.5", "~nobody/x", "v.onnx", "http://[", "\0", "\ud800", "1e999"]
)
leaves = st.none() | st.booleans() | st.integers(-1, 90) | st.integers() | st.floats() | st.text("a1 :é") | words
values = leaves | st.lists(leaves, max_size=2) | st.dictionaries(leaves, leaves, max_size=1)


def section(kind):
    return st.dictionaries(st.sampled_from([field.name for field in fields(kind)]), values, max_size=2)


sections = [
    st.fixed_dictionaries({name: section(kind)})
    for name, kind in [("limits", Limits), ("server", ServerConfig), ("speech", Voice)]
]
documents = st.one_of(section(Profile), *sections, values).map(lambda content: yaml.dump(content).encode())
yaml_tokens = [*":-[]{},#|>'\"?%\t\n ", "&a ", "*a", "<<", "!!binary ", "---\n", '"\\U99999999"', "limits: ", "sizes: "]
yaml_fragments = st.lists(st.sampled_from(yaml_tokens), max_size=8).map(lambda parts: "".join(parts).encode())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("profile") / "mine.yaml"


@seeded
@given(documents | yaml_fragments | st.binary())
def test_any_file_is_a_profile_or_an_input_error(file, content):
    file.write_bytes(content)
    try:
        profile = read_profile(file, {}).profile
    except InputError as error:
        assert "mine.yaml" in str(error)
    else:
        assert Settings().resolved(profile, Size(3, 4)).window == profile.window
        assert all(abs(strength) <= 4 for _, strength in profile.extra_loras)


@seeded
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "tiny": st.booleans(),
            "lora_scale": st.floats(0, 4),
            "backend": st.sampled_from(["auto", "reference", "fp8"]),
            "window": st.integers(3, 60).map(lambda count: 4 * count + 1),
        },
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_was_written_is_what_is_read(file, chosen, encoding, newline):
    file.write_text(yaml.dump(chosen), encoding, newline=newline)
    assert read_profile(file, {}).profile == Profile(**chosen)
