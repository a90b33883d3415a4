"""The page's layout. Each declared setting gets a field here by itself, from its type, label, help and group."""

import html
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component

from warmtalk.config.geometry import SIZE_NAMES, Size
from warmtalk.config.options import Option, options_of
from warmtalk.config.profile import Profile
from warmtalk.config.settings import FORM_OPTIONS, Settings, format_settings
from warmtalk.request.files import FILES

THEME = gr.themes.Default(
    primary_hue="orange",
    neutral_hue="stone",
    radius_size="lg",
    font=[gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    font_mono=["ui-monospace", "monospace"],
)

_DEFAULT_PROMPT = Settings().prompt
_FIRST_VIEW = ("prompt", "preset")  # most other settings are in a closed section
_FINISHING = ("takes", "keep_motion", "prompt_at", "subtitles")
_SECOND_SPEAKER = ("speaking", "split_channels")
_NO_WIDGET = ("at", "voice")  # "Retake from here" takes the first from the player, and speech.js shows the second
_SHORT_TEXTS = ("focus", "output_size")
FORM_ROLES = [role for role in FILES if role != "continue_from"]  # "Retake from here" continues a video
_PLACED_ROLES = ("source", "audio", "second_audio")  # any other file is under "Takes, later prompts and sound"
_LABELS = (
    {name: each.label for name, each in FORM_OPTIONS.items()}
    | {role: FILES[role].label for role in FORM_ROLES}
    | {"text": "Text to speak", "preset": "Quality", "region": "What to change"}
)
_HELP = {  # where a setting's own is for those who know the model
    "preset": "Fast is quickest and roughest, then Draft. Expressive follows the speech more strongly.",
    "region": "With only the face, the rest of the video stays as it is, at its own size and length.",
    "subtitles": "Add the text to the video as subtitles, which can be downloaded too.",
    "prompt_at": "One on each line: a time, and what happens from about then on.",
}
_SHAPES = {"landscape": Size(16, 9), "portrait": Size(9, 16), "square": Size(1, 1)}
_WEBCAM = {
    "device": "webcam",
    "start": "Use the webcam",
    "finish": "Take the photo",
    "hint": "or drop or paste a file here",
}
_MICROPHONE = {"device": "microphone", "start": "Record", "finish": "Stop", "hint": "or drop a file here"}


def build_page(profile: Profile, voices: list[str]) -> gr.Blocks:
    widgets: dict[str, Component] = {}

    def fields(names: Iterable[str]) -> dict[str, Component]:
        return {name: _widget(FORM_OPTIONS[name], profile) for name in names}

    with gr.Blocks(title="warmtalk", analytics_enabled=False) as page:
        _html(_template("header"))
        _html(_template("live") % {"voice": _template("voice") % "Voice for typed text", "prompt": _DEFAULT_PROMPT})
        with gr.Row(elem_id="columns"):
            with gr.Column(scale=5, min_width=320, elem_id="form"):
                _html(_template("form_top"))
                _file_input("source", profile, _WEBCAM, preview=_template("crop"))
                _html(_template("speech_tabs"))  # not gr.Tabs, which mounts a tab's content only when it is opened
                _file_input("audio", profile, _MICROPHONE)
                widgets["text"] = _text_to_speak()
                voice_pickers = _template("voice") % "Voice" + _template("voice") % "Speaker 2"
                _html(_template("script") + voice_pickers, elem_id="field-voice")
                widgets["region"] = _region(profile)
                widgets |= fields(_FIRST_VIEW)
                with _section("A second speaker", "second-speaker"):
                    _file_input("second_audio", profile, _MICROPHONE)
                    widgets |= fields(_SECOND_SPEAKER)
                with _section("Takes, later prompts and sound", "finishing"):
                    widgets |= fields(_FINISHING)
                    for file in [FILES[role] for role in FORM_ROLES if role not in _PLACED_ROLES]:
                        _html(_template("file_label") % (html.escape(file.label), html.escape(file.help)))
                        device = _MICROPHONE if file.kind == "audio" else _WEBCAM
                        _file_input(file.role, profile, device, classes="further-file")
                with _section("Advanced settings", "advanced"):
                    widgets |= fields(name for name in FORM_OPTIONS if name not in (*widgets, *_NO_WIDGET))
                with gr.Column(elem_id="submit"):
                    _html(_template("summary"))
                    generate = gr.Button("Generate", variant="primary", size="lg", elem_id="generate")
            with gr.Column(scale=6, min_width=320, elem_id="results"):
                _html(_template("monitor"))
        shapes = {name: str(_size_for(shape, profile)) for name, shape in _SHAPES.items()}
        offers = {"voices": voices, "shapes": shapes, "default_prompt": _DEFAULT_PROMPT}
        _connect_widgets(page, widgets, generate, offers)
    return page


def as_widget_values(settings: Settings) -> dict[str, str | bool]:
    """What the fields hold for each setting that differs from its default."""
    texts = format_settings(settings)
    return {name: getattr(settings, name) if FORM_OPTIONS[name].value_type is bool else texts[name] for name in texts}


def _text_to_speak() -> Component:
    return gr.Textbox(
        "", label=_LABELS["text"], container=False, lines=3, placeholder="What they say", elem_id="field-text"
    )


def _region(profile: Profile) -> Component:
    """Only the face, as `warmtalk dub` does, where the server has a face detector or its restore fetches one."""
    finds_faces = profile.face_detector or profile.paths.face_detector.is_file() or not profile.uses_stand_ins
    choices = [("Only the face", "face"), ("The whole frame", "frame")]
    return gr.Radio(choices, value="face" if finds_faces else "frame", **_described(FORM_OPTIONS["region"]))


def _size_for(shape: Size, profile: Profile) -> Size:
    """One that the server has warmed, if it has one of that orientation."""
    size = profile.size_for(shape)
    is_alike = (size.width > size.height, size.width < size.height) == (
        shape.width > shape.height,
        shape.width < shape.height,
    )
    return size if is_alike else size.with_shape_of(shape)


def _described(option: Option) -> dict[str, Any]:
    name = option.name
    return {"label": _LABELS.get(name, option.label), "info": _HELP.get(name, option.help), "elem_id": f"field-{name}"}


def _widget(option: Option, profile: Profile) -> Component:
    """A number is a text box: a seed can exceed JavaScript's numbers, and an empty box means the default."""
    common = _described(option)
    if option.name == "size":
        named = () if profile.tiny else SIZE_NAMES  # they are full sizes, far too slow on a CPU
        sizes = [("Automatic", ""), *((str(size), str(size)) for size in (*profile.default_sizes, *named))]
        return gr.Dropdown(sizes, value="", allow_custom_value=True, **common)
    if option.value_type is bool:
        return gr.Checkbox(option.default, **common)
    if option.choices and not option.repeatable:
        default = option.default_text if option.default_text in option.choices else ""
        choices = [(each.replace("-", " ").capitalize(), each) for each in option.choices]
        return gr.Radio(choices if default else [("Automatic", ""), *choices], value=default, **common)
    if option.name == "prompt_at":
        return gr.Textbox(
            "", placeholder="12 She smiles.\n1:30 She points to the left.", lines=2, max_lines=8, **common
        )
    is_short = option.name in _SHORT_TEXTS or (option.value_type in (int, float) and not option.repeatable)
    common["elem_classes"] = "narrow" if is_short else None
    from_profile = getattr(profile, option.name) if option.name in options_of(Profile) else None
    return gr.Textbox(
        "", placeholder=str(from_profile or option.default_text), max_lines=1 if is_short else 6, **common
    )


def _connect_widgets(
    page: gr.Blocks, widgets: dict[str, Component], generate: gr.Button, offers: dict[str, Any]
) -> None:
    """Hand the widgets to the page's scripts as `window.widgets`, through events that run in the browser alone.

    It has their `defaults` and `labels` by name, the files' `roles`, the server's `offers` and `setValues(values)`, and
    calls `onChange` and `onGenerate` with the values.
    """
    components, names = list(widgets.values()), json.dumps(list(widgets))
    defaults = {name: widget.value for name, widget in widgets.items()}
    declared = {"defaults": defaults, "labels": _LABELS, "roles": FORM_ROLES} | offers

    def send_values(callback: str) -> str:
        by_name = f"Object.fromEntries({names}.map((name, index) => [name, values[index]]))"
        return f"(...values) => {{ window.widgets?.{callback}?.({by_name}) }}"

    gr.on([each.change for each in components], None, components, js=send_values("onChange"))  # type: ignore[attr-defined]
    generate.click(None, components, js=send_values("onGenerate"))
    setter = gr.Button(visible="hidden", elem_id="set-values")
    setter.click(None, None, components, js=f"() => {names}.map(name => widgets.values[name])")
    page.load(None, js=f"() => {{ ({_template('start', '.js')})({json.dumps(declared)}) }}")


@contextmanager
def _section(title: str, elem_id: str) -> Iterator[None]:
    """Not `gr.Accordion`, which fetches and mounts its content only when first opened: too late in a network drop."""
    with gr.Column(elem_id=elem_id, elem_classes="section"):
        _html(f"<details><summary>{title}</summary></details>")
        with gr.Column(elem_classes="section-body"):
            yield


def _file_input(role: str, profile: Profile, device: dict[str, str], preview: str = "", classes: str = "") -> None:
    """Not Gradio's boxes for files, which go by a file's name, and lose what they cannot upload at once."""
    facts = {"label": _LABELS[role], "max_bytes": profile.limits.upload_gb * 1e9, "preview": preview}
    _html(_template("file_input") % (facts | device), elem_id=f"field-{role}", elem_classes=classes or None)


def _html(template: str, **options: Any) -> None:
    gr.HTML(html_template=template, js_on_load=None, apply_default_css=False, **options)


def _template(name: str, suffix: str = ".html") -> str:
    return (Path(__file__).with_name("templates") / (name + suffix)).read_text(encoding="utf-8")
