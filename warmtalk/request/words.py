"""The checks of a text to speak, before and after it is spoken."""

from warmtalk.config.script import Cue
from warmtalk.config.settings import SAMPLE_RATE
from warmtalk.errors import InputError
from warmtalk.request.checked import CheckedRequest
from warmtalk.request.script import refuse_file_name
from warmtalk.speech import check_text
from warmtalk.speech.cues import is_timed, read_timed_script
from warmtalk.speech.wav import read_transcript


def check_words(check: CheckedRequest) -> None:
    request, text, voice = check.request, check.request.unspoken_text, check.capacity.voice
    check.refuse("text", text and "audio" in request.files, "Give audio or text, not both.")
    with check.about("text"):
        refuse_file_name(text)
    if not (request.text or request.live):
        check.refuse("voice", check.asked.voice, "voice has no effect without a text to speak.")
    elif voice:
        with check.about("text"):
            voices = voice.choose(check.asked.voice, request.text)
            if text:
                check.note("text", *check_text(text, *voices, timecode=check.timecode))


def check_cue_times(check: CheckedRequest) -> None:
    """A mistyped hour would otherwise be found only after its silence had been written."""
    if not is_timed(text := check.request.unspoken_text):
        return
    with check.about("text"):
        script = read_timed_script(text, check.timecode)
        source, minutes = check.source, check.profile.limits.audio_minutes
        if late := next((cue for cue in script.cues if cue.shown.end > 60 * minutes), None):
            raise InputError(f"The subtitles' {script.label(late)} ends past the limit of {minutes:g} minutes.")
        if source and source.seconds and check.asked.region == "face":
            seconds = source.seconds
            if late := next((cue for cue in script.cues if cue.turns and cue.shown.start >= seconds), None):
                raise InputError(
                    f"The subtitles' {script.label(late)} starts after the end of {check.request.name('source')}, "
                    f"which lasts {seconds:.2f} s."
                )


def read_subtitles_and_notes(check: CheckedRequest) -> None:
    """A recording that warmtalk spoke holds its own subtitles and notes."""
    request, is_wanted = check.request, check.asked.subtitles
    if request.live or not (check.speech and (request.text or is_wanted)):
        return
    transcript, delay = read_transcript(check.speech[0].path), check.speech[0].delay / SAMPLE_RATE
    check.note("text", *transcript.notes)
    if not is_wanted:
        return
    check.subtitles = [Cue(start + delay, end + delay, text) for start, end, text in transcript.subtitles]
    if request.text:
        message = "The text was spoken without the times that subtitles need: give it again, to be spoken anew."
    else:
        message = "subtitles need a text or a script to speak: a recording is not transcribed."
    check.refuse("subtitles", not check.subtitles, message)
