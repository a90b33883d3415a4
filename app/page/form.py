"""The page's layout and its events. Gradio is told to convert nothing: files reach us as they were uploaded."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, get_args

import gradio as gr
from gradio.components import Component

from app.page.review import PLACES, Review, uploaded
from app.server.service import Service
from warmtalk.config.profile import Profile
from warmtalk.config.settings import DEFAULT_PROMPT, PRESETS, SIZE_NAMES, Schedule, Settings, Size

THEME = gr.themes.Default(
    primary_hue="orange",
    neutral_hue="stone",
    radius_size="lg",
    font=[gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    font_mono=["ui-monospace", "monospace"],
)
UPLOAD_HOURS = 24  # for which a file that was added to the form can be used

_HERE = Path(__file__).parent
_QUIET: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "undocumented"}
_BUSY = "() => {{ document.getElementById('generate').ariaBusy = {} }}"
_ANNOUNCE = "id => { document.dispatchEvent(new CustomEvent('warmtalk-job', { detail: id })) }"
_LABELS = {"crf": "H.264 CRF", "apg_momentum": "APG momentum", "apg_norm_threshold": "APG threshold"}


def build_page(service: Service) -> gr.Blocks:
    given: dict[str, Component] = {}  # the files and the text
    settings: dict[str, Component] = {}
    said: dict[str, gr.HTML] = {}

    with gr.Blocks(title="warmtalk", analytics_enabled=False, delete_cache=(3600, 3600 * UPLOAD_HOURS)) as page:
        _html(html_template=_read("header.html"))
        with gr.Row(elem_id="columns"):
            with gr.Column(scale=5, min_width=320, elem_id="form"):
                _source(given)
                said["source"] = _html(elem_id="source-said", elem_classes="said")
                _speech(given, "audio", or_text=True)
                said["audio"] = _html(elem_id="audio-said", elem_classes="said")
                _basics(settings)
                with gr.Accordion("A second speaker", open=False):
                    _second_speaker(given, settings)
                said["second_audio"] = _html(elem_id="second-said", elem_classes="said")
                with gr.Accordion("Advanced settings", open=False, elem_id="advanced"):
                    _advanced(settings, service.profile)
                with gr.Column(elem_id="submit"):
                    said["summary"] = _html(elem_id="summary", elem_classes="said")
                    generate = gr.Button("Generate", variant="primary", size="lg", elem_id="generate")
            with gr.Column(scale=6, min_width=320, elem_id="results"):
                monitor = _html(html_template=_read("monitor.html"), js_on_load=_read("player.js", "monitor.js"))
        new_job = gr.Textbox(visible="hidden")

        def review(*values: Any) -> Review:
            form = dict(zip([*given, *settings], values, strict=True))
            files = {role: form[form[f"{role}_tab"]] for role in ("source", "audio", "second_audio")}
            text = (files.pop("audio") or "").strip() if form["audio_tab"] == "text" else ""
            chosen = {
                name: form[name] for name in settings if files["second_audio"] or name not in ("speaking", "boxes")
            }
            return Review(service, {role: uploaded(value) for role, value in files.items() if value}, text, chosen)

        def check(*values: Any) -> list[str]:
            (found := review(*values)).check()
            return [found.said[place] for place in PLACES]

        def submit(*values: Any) -> list[str]:
            job_id = (found := review(*values)).submit()
            return [*(found.said[place] for place in PLACES), job_id]

        def reuse(event: gr.EventData) -> Any:
            job = service.queue.store.get(event.id)
            return [_as_typed(job.settings, service.profile)[name] for name in settings] if job else gr.skip()

        inputs, outputs = [*given.values(), *settings.values()], [said[place] for place in PLACES]
        changes = [each.change for each in inputs if each is not settings["prompt"]]  # type: ignore[attr-defined]
        gr.on(changes, check, inputs, outputs, preprocess=False, trigger_mode="always_last", **_QUIET)
        generate.click(None, js=_BUSY.format("true"))
        submitted = generate.click(submit, inputs, [*outputs, new_job], preprocess=False, **_QUIET)
        submitted.then(None, js=_BUSY.format("false"))
        submitted.success(None, new_job, js=_ANNOUNCE)
        monitor.click(reuse, None, list(settings.values()), **_QUIET)
    return page


def _source(given: dict[str, Component]) -> None:
    with gr.Tabs():
        with gr.Tab("Picture, or video to dub") as file:
            given["source"] = _file("source")
        with gr.Tab("Webcam") as webcam:
            given["webcam"] = gr.Image(sources=["webcam", "clipboard"], show_label=False, height=220, buttons=[])
    given["source_tab"] = _open_tab(source=file, webcam=webcam)


def _speech(given: dict[str, Component], role: str, or_text: bool) -> None:
    tabs = {}
    with gr.Tabs():
        with gr.Tab("Recording") as tabs[role]:
            given[role] = _file(role)
        with gr.Tab("Microphone") as tabs[f"{role}_microphone"]:
            given[f"{role}_microphone"] = gr.Audio(sources=["microphone"], show_label=False, editable=False, buttons=[])
        if or_text:
            with gr.Tab("Text to speak") as tabs["text"]:
                given["text"] = gr.Textbox(
                    label="Text to speak", show_label=False, lines=4, placeholder="What they say"
                )
    given[f"{role}_tab"] = _open_tab(**tabs)


def _basics(settings: dict[str, Component]) -> None:
    settings["prompt"] = gr.Textbox(label="Prompt", placeholder=DEFAULT_PROMPT, max_lines=6, elem_id="prompt")
    settings["preset"] = gr.Radio(
        [(name.capitalize(), name) for name in PRESETS],
        value=Settings.preset,
        label="Preset",
        info="Draft is the quickest. Expressive follows the audio more strongly, and takes about twice as long.",
    )


def _second_speaker(given: dict[str, Component], settings: dict[str, Component]) -> None:
    _speech(given, "second_audio", or_text=False)
    ways = [("Together", "together"), ("In turn", "in-turn")]
    settings["speaking"] = gr.Radio(ways, value="together", label="The two recordings play")
    settings["boxes"] = gr.Textbox(
        label="Where they are",
        info="In the picture's own pixels, and drawn on the crop above. By default its left and right halves.",
        placeholder="x1,y1,x2,y2;x1,y1,x2,y2",
    )


def _advanced(settings: dict[str, Component], profile: Profile) -> None:
    """Every setting that has no place of its own. An empty box leaves the choice to the preset or the server."""
    named = () if profile.tiny else SIZE_NAMES  # they are full sizes, far too slow on a CPU
    sizes = [("Automatic", ""), *((str(size), str(size)) for size in (*profile.default_sizes, *named))]
    defaults = asdict(Settings().resolved(profile, Size(1, 1))) | dict.fromkeys(PRESETS["standard"], "by the preset")
    with gr.Row():
        settings["size"] = gr.Dropdown(sizes, value="", label="Size", allow_custom_value=True, min_width=140)
        schedules = [("Automatic", ""), *get_args(Schedule)]
        settings["schedule"] = gr.Dropdown(schedules, value="", label="Schedule", min_width=140)
        for name in (field.name for field in fields(Settings)):
            if name not in (*settings, "apg", "negative_prompt"):
                label, default = _LABELS.get(name) or name.replace("_", " ").capitalize(), defaults[name]
                hint = "" if default is None else str(default)
                settings[name] = gr.Textbox(label=label, placeholder=hint, max_lines=1, min_width=140)
    settings["negative_prompt"] = gr.Textbox(label="Negative prompt", info="Needs a text guidance other than 1.")
    settings["apg"] = gr.Checkbox(label="Adaptive projected guidance (APG)")


def _as_typed(used: Settings, profile: Profile) -> dict[str, Any]:
    """A job's settings as someone would enter them: with what goes without saying left empty."""
    unsaid = asdict(Settings(preset=used.preset).resolved(profile, Size(1, 1)))
    typed = {name: "" if value in (None, unsaid[name]) else str(value) for name, value in asdict(used).items()}
    always = {"preset": used.preset, "size": used.size, "seed": str(used.seed), "apg": used.apg}
    return typed | always | {"speaking": used.speaking or "together"}


def _open_tab(**tabs: gr.Tab) -> gr.Textbox:
    """A hidden box that holds the name of the open tab."""
    box = gr.Textbox(next(iter(tabs)), visible="hidden")
    for name, tab in tabs.items():
        tab.select(None, None, box, js=f"() => {name!r}")
    return box


def _file(role: str) -> gr.File:
    """Gradio's boxes for pictures, video and audio go by a file's name, and refuse much that we can read."""
    return gr.File(show_label=False, elem_id=role, elem_classes="file")


def _html(js_on_load: str | None = None, **options: Any) -> gr.HTML:
    return gr.HTML(js_on_load=js_on_load, apply_default_css=False, **options)


def _read(*names: str) -> str:
    return "\n".join((_HERE / name).read_text(encoding="utf-8") for name in names)
