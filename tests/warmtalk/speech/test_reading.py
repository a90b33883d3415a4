"""Texts as people and language models write them: the phonemes that the real Piper voice is given, or a refusal."""

import json
import subprocess
import sys
import unicodedata
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

from warmtalk import InputError
from warmtalk.speech import DEFAULT_PIPER_VOICE, Voice, check_text, speak, synthesizer
from warmtalk.speech.piper import voice_file
from warmtalk.speech.pronounce import pronounce


@pytest.fixture(scope="module")
def says():
    """The phonemes of each utterance that a text becomes. The network that turns them into sound is left out."""
    synthesize = synthesizer(Voice())
    list(synthesize("Hello."))

    def phonemes(text):
        check_text(text, Voice())
        with (
            mock.patch("piper.PiperVoice.phonemes_to_ids") as given,
            mock.patch("piper.PiperVoice.phoneme_ids_to_audio", return_value=np.ones(1)),
        ):
            list(synthesize(text))
        return [unstressed(call.args[0]) for call in given.call_args_list]

    return phonemes


def unstressed(phonemes):
    return "".join(each for each in phonemes if each not in "ˈˌʲ ")


def espeak(sentences):
    from piper.phonemize_espeak import EspeakPhonemizer

    voice = json.loads(voice_file(DEFAULT_PIPER_VOICE, ".json").read_bytes())["espeak"]["voice"]
    return [unstressed(each) for each in EspeakPhonemizer().phonemize(voice, sentences)]


@pytest.mark.parametrize(
    "written, spoken",
    [
        ("It costs $49.95, and we start at 8:00.", "It costs 49 dollars and 95 cents, and we start at 8 o'clock."),
        ("Pay £0.99, €1.01 or $1.00/mo.", "Pay 99 pence, 1 euro and 1 cent or 1 dollar per month."),
        ("Come at 9.30am to Elm Ave. or to Main St. today.", "Come at 9 30 AM to Elm Avenue or to Main Street today."),
        ("We have 1.5M users and 3M fans in 4K.", "We have 1.5 million users and 3 million fans in 4K."),
        ("Take 5 µg, as on p. 4.", "Take 5 micrograms, as on page 4."),
        ("Dr. Lee met Mr. Kay before World War II.", "Doctor Lee met Mister Kay before World War Two."),
        ("Prof. Ng vs. Ms. Day on Henry VIII.", "Professor Ng versus Miz Day on Henry the eighth."),
        ("Water boils at 100 ℃.", "Water boils at 100 degrees Celsius."),
        ("Well... let me think… Yes.", "Well, let me think, yes."),
        (unicodedata.normalize("NFD", "Her résumé is at the café."), "Her résumé is at the café."),
        ("ItÃ¢â‚¬â„¢s Nguyễn’s 𝐛𝐨𝐥𝐝 i\u00addea.", "It's Nguyen's bold idea."),
        (
            "## Step one\n\nThis is **very** important:\n- open the *door*\n- sit down 😊",
            "Step one. This is very important:\nOpen the door. Sit down",
        ),
        ("Fractions\n\nWe need two things\nApples\nPaper", "Fractions. We need two things. Apples. Paper"),
        ("An editor wrapped this line in the\nmiddle.", "An editor wrapped this line in the middle."),
        ("1. Look\n2. Leap\n\n42.", "One. Look. Two. Leap. 42."),
        ("| Fruit | Price |\n|---|---|\n| Pear | €1 |", "Fruit, price. Pear, one euro"),
        ("Read [the guide](https://a.org/b) at https://www.example.com/.", "Read the guide at example.com."),
        ("<speak><p>Salt &amp; <b>pepper</b></p><p>Oil</p></speak>", "Salt and pepper. Oil"),
        ('She said "Go. Now." Then she left.', "She said go. Now. Then she left."),
        ("Add 5-10% or $5–$10.", "Add 5 to 10 percent or 5 to 10 dollars."),
        ("We sold 1000 units for $1.5M.", "We sold 1000 units for 1.5 million dollars."),
        ("Walk 5 m at 2 km/h, 24/7.", "Walk 5 meters at 2 kilometers per hour, 24 7."),
        ("No. I said No. 5. Really?...", "No. I said number 5. Really?"),
        ("Use 1/2 cup.", "Use one half cup."),
        ("Call (555) 123-4567.", "Call five five five, one two three, four five six seven."),
        ("Due 2024-03-15.", "Due the fifteenth of March twenty twenty four."),
        ("Since the 1990s.", "Since the nineteen nineties."),
        ("So 2*3*4 > x².", "So 2 times 3 times 4 greater than x squared."),
        ("(S1): Hello.", "Hello."),
        ("The first sound (S1) is low.", "The first sound S1 is low."),
    ],
)
def test_what_piper_says(says, written, spoken):
    assert says(written) == [phonemes for line in spoken.splitlines() for phonemes in espeak(line)]


def test_every_symbol_is_said_or_refused(says):
    unsaid = []
    for symbol in map(chr, [*range(0x21, 0x17F), *range(0x2010, 0x2300)]):
        if unicodedata.category(symbol)[0] in "SN" or symbol in "#%&*@/§¶†‰":
            with suppress(InputError):
                said = says(text := f"Go {symbol} go.")
                is_noted = check_text(text, Voice())
                if not is_noted and (said == espeak("Go go.") or "sɪmb" in said[0] or "lɛtə" in said[0]):
                    unsaid.append(symbol)
    assert "".join(unsaid) == "`®™"  # which nobody reads out


def test_a_heading_and_a_break_are_followed_by_silence():
    blocks = list(synthesizer(Voice())('# Hi\nHello. <break time="1s"/> Bye.'))
    assert [len(samples) / rate for rate, samples in blocks if not samples.any()] == [0.3, 1]


@pytest.mark.parametrize(
    "text, named",
    [
        ("Our office in 北京市 opens today.", "北京市"),
        ("They say привет and γειά.", "'привет', 'γειά'"),
        ("Run this:\n```sh\nls\n```", "a block of code"),
        ("Look: ![a cat](cat.png)", "a picture"),
        ("It costs ~~50~~ 40.", "struck-out"),
        ('<prosody rate="slow">Hello.</prosody>', "<prosody>"),
        ('Wait. <break time="1h"/>', "'1h'"),
        ("Wait." + '<break time="10s"/>' * 61, "600 s"),
        ("[upbeat music] Hello.", "[upbeat music]"),
        ("[Ann]: Hello\n\nGoodbye.", "[Ann]"),
        ("I was (laughs) joking.", "(laughs)"),
        ("(Leans forward)\nListen.", "(Leans forward)"),
        ("Hi. *looks around* Come in.", "looks around"),
        ("Dear {name}, welcome.", "{name}"),
        ("If a<b and c>d, stop.", "<b and c>"),
        (r"Take \frac12 of it.", "frac"),
        ("So p ⇒ q for 5 ₿.", "'⇒', '₿'"),
        ("See https://a.org/watch?v=x1Yz.", "watch?v="),
        ("A café.".encode("cp1252").decode(errors="surrogateescape"), "not UTF-8"),
        ("(s1) Hello. (s2) Hi.", "only one voice"),
        ("😊 :)", "no words"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_what_piper_cannot_say_is_named(text, named):
    with pytest.raises(InputError) as refusal:
        check_text(text, Voice())
    assert named in str(refusal.value) and refusal.value.field == "text"


def test_each_language_keeps_its_own_script_and_numbers():
    assert pronounce("Es kostet $5 um 8:00... für 2 kg.", "de_DE") == "Es kostet 5 $ um 8:00, für 2 kg."
    assert pronounce("价格是$5。", "zh_CN") == "价格是五美元。"
    assert pronounce("On 03/04/2024.", "en_GB") == "On the third of april twenty twenty four."
    russian = Voice(voice="ru_RU-irina-medium")
    assert check_text("Привет, iPhone.", russian) == []
    with pytest.raises(InputError, match="北京"):
        check_text("Привет, 北京.", russian)


def test_a_voice_file_speaks_the_language_of_its_configuration(tmp_path):
    config = json.loads(voice_file(DEFAULT_PIPER_VOICE, ".json").read_bytes()) | {"espeak": {"voice": "es"}}
    (tmp_path / "mine.onnx.json").write_text(json.dumps(config))
    (tmp_path / "mine.onnx").symlink_to(voice_file(DEFAULT_PIPER_VOICE))
    with pytest.raises(InputError, match="cannot say '¥'"):  # which an English voice would be given as "yen"
        speak("Cuesta ¥5.", tmp_path / "speech.wav", Voice(voice=str(tmp_path / "mine.onnx")))


def test_checking_a_text_loads_nothing_heavy():
    check = "import sys; from warmtalk.speech import *; check_text('It costs $5.', Voice()); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert not {"torch", "numpy", "onnxruntime", "wetext"} & set(loaded)


def test_words_of_another_language_are_named_but_names_and_loan_words_are_not():
    (note,) = check_text("To jest część pierwsza.", Voice())
    assert "English" in note and "'część'" in note
    assert not check_text("Lech Wałęsa ate hors d'œuvres at a café.", Voice())
