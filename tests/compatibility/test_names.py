"""Every Python name that the docs show still exists, and takes its documented arguments."""

import inspect
import re
from pkgutil import resolve_name

import pytest

from tests.support.server import ROOT

FILES = "second_audio soundtrack continue_from"
# Each name with its arguments: those before the * may be given in that order. Remove only with an upgrade step.
DOCUMENTED = {
    "warmtalk:Settings": "* prompt prompt_at preset seed",
    "warmtalk:Profile": "* workspace tiny model weights backend gpus loras",
    "warmtalk:Limits": "* audio_minutes",
    "warmtalk:read_inputs": f"source audio settings profile * {FILES}",
    "warmtalk:Inputs.takes": "self",
    "warmtalk:read_job": "file settings profile",
    "warmtalk:Job": "* audio text",
    "warmtalk:Job.read": "self profile",
    "warmtalk:load": "profile * on_block",
    "warmtalk:generate": "pipeline inputs output on_progress * overwrite",
    "warmtalk:Pipeline.windows": "self inputs",
    "warmtalk:LiveSession": "pipeline picture settings * sample_rate idle",
    "warmtalk:LiveSession.feed": "self samples",
    "warmtalk:LiveSession.stream": "self on_fragment",
    **{f"warmtalk:LiveSession.{name}": "self" for name in ("flush", "interrupt", "end", "stop", "windows")},
    "warmtalk:LiveSession.play": "self on_output",
    **{f"warmtalk:{name}": "" for name in ("LiveFrame", "SpeechStarted", "SpeechEnded", "Interrupted")},
    **{f"warmtalk:{kind}Error": "" for kind in ("Input", "Weights", "Unavailable", "QueueFull", "Generation")},
    "warmtalk.client:Client": "url token",
    "warmtalk.client:Client.submit": f"self source audio settings * text script {FILES} idempotency_key",
    "warmtalk.client:Client.wait": "self job_id on_progress",
    "warmtalk.client:Client.download": "self job_id output * overwrite",
    "warmtalk.client:Client.list": "self status",
    "warmtalk.client:Client.cancel_on_interrupt": "self job_ids",
    **{f"warmtalk.client:Client.{name}": "self job_id" for name in ("remix", "stream", "get", "cancel", "delete")},
    **{f"warmtalk.client:Client.{name}": "self" for name in ("status", "close")},
    "warmtalk.client:generate_on_server": f"url source audio settings output * {FILES} on_progress overwrite",
    "warmtalk.speech:Voice": "* voice url model",
    "warmtalk.speech:speak": "text output voice * overwrite",
    "warmtalk.speech:speak_turns": "text",
    "warmtalk.kernels.hopper:NormRope": "q_weight k_weight rope",
    **{f"warmtalk.kernels.hopper:{name}": "q k v" for name in ("attend", "simulate", "pack")},
    **{f"warmtalk.kernels.hopper:{name}": "" for name in ("check", "attend_packed")},
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_it_takes_its_documented_arguments(name):
    documented = resolve_name(name)
    assert callable(documented)
    if arguments := DOCUMENTED[name]:
        positional, _, keywords = (part.split() for part in arguments.partition("*"))
        signature = inspect.signature(documented)
        assert list(signature.parameters)[: len(positional)] == positional
        signature.bind_partial(*positional, **dict.fromkeys(keywords))


def test_the_reference_shows_no_other_name():
    page = (ROOT / "docs/reference/python.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    shown = set(re.findall(r"`(?:\w+\.)?(\w+)(?:\(.*?\))?`", first_cells))
    assert shown and shown <= {part for name in DOCUMENTED for part in re.split("[:.]", name)}
