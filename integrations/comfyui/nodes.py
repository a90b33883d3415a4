"""The nodes. Each input that is not a file is the server's setting of the same name."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar
from comfy_api.input_impl import VideoFromFile

from .client import Client, Upload
from .uploads import audio_upload, picture_upload, video_upload

MAX_SEED = 2**53 - 1  # the largest whole number that the browser holds exactly


def _text(tooltip: str, **options: object) -> tuple[str, dict[str, object]]:
    return "STRING", {"default": "", "tooltip": tooltip, **options}


COMMON_INPUTS = {
    "audio": ("AUDIO", {"tooltip": "The speech. The video is as long as this."}),
    "prompt": _text("What happens in the video.", default="A person is talking to the camera.", multiline=True),
    "preset": (
        ["fast", "draft", "standard", "expressive"],
        {"default": "standard", "tooltip": "Two, three or four steps. Expressive follows the audio more strongly."},
    ),
    "seed": ("INT", {"default": 42, "min": 0, "max": MAX_SEED, "control_after_generate": True}),
    "size": _text("WIDTHxHEIGHT to generate, in multiples of 16. If empty, the server chooses."),
    "boxes": _text("Where the speaker is, as x1,y1,x2,y2 in the source's pixels; for two, put ; between them."),
}


class VideoNode:
    CATEGORY = "video/warmtalk"
    FUNCTION = "run"
    RETURN_TYPES = ("VIDEO",)


class TalkingVideo(VideoNode):
    DESCRIPTION = "Makes a picture speak, on a warmtalk server."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"image": ("IMAGE",), **COMMON_INPUTS},
            "optional": {"second_audio": ("AUDIO", {"tooltip": "The second speaker's speech."})},
        }

    def run(self, image: Any, audio: Any, second_audio: Any = None, **settings: object) -> tuple[VideoFromFile]:
        files = {"input_reference": picture_upload(image), "audio": audio_upload(audio)}
        if second_audio is not None:
            files["second_audio"] = audio_upload(second_audio, "second_audio")
        return (_make_video(files, settings),)


class Dub(VideoNode):
    DESCRIPTION = "Gives a video new speech, on a warmtalk server. Only the face changes."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        boxes = _text("The face to dub, as x1,y1,x2,y2 in the video's pixels. If empty, the server finds it.")
        audio = ("AUDIO", {"tooltip": "The new speech."})
        return {"required": {"video": ("VIDEO",), **COMMON_INPUTS, "audio": audio, "boxes": boxes}}

    def run(self, video: Any, audio: Any, **settings: object) -> tuple[VideoFromFile]:
        with video_upload(video) as source:
            files = {"input_reference": source, "audio": audio_upload(audio)}
            return (_make_video(files, {**settings, "region": "face"}),)


def _make_video(files: Mapping[str, Upload], settings: Mapping[str, object]) -> VideoFromFile:
    bar = ProgressBar(100)

    def on_progress(percent: int) -> None:
        throw_exception_if_processing_interrupted()
        bar.update_absolute(percent)

    # The file outlives this call, since ComfyUI caches the result. It empties this folder when it starts.
    output = Path(folder_paths.get_temp_directory(), f"warmtalk-{uuid.uuid4().hex}.mp4")
    output.parent.mkdir(parents=True, exist_ok=True)
    Client().make_video(files, settings, on_progress, to=output)
    return VideoFromFile(str(output))
