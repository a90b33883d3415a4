"""What Piper can say, and how a sentence must be written for it to be said rightly.

Piper's front end, espeak-ng, passes over most symbols, and reads a foreign script as "Chinese letter, Chinese letter".
"""

import unicodedata
from functools import cache

import regex

from warmtalk.speech.english import ENGLISH_SYMBOLS, SYMBOL_IN_CONTEXT, normalize_english, wetext_normalize
from warmtalk.speech.text import find_cues, split_sentences

_SYMBOLS = "$€£¥¢₹₩%&+=@#/°§©±×÷−≈≠≤≥¼½¾⅓⅔²³"  # that espeak-ng has words for, though not in every language
_SCRIPTS = {"Hans": ["Han"], "Hant": ["Han"], "Jpan": ["Han", "Hiragana", "Katakana"], "Kore": ["Hangul"]}

SYMBOL = regex.compile(r"[\p{S}\p{C}\p{Nl}\p{No}#%&*@\\§¶†‡‰′″\[\]{}](?<![\u200c\u200d〇])")
_UNREADABLE = regex.compile(
    r"\b(?:https?://|www\.)\S{0,200}?[?#%]\w\S*"  # an address with a query
    r"|\\[a-zA-Z]+|\$[a-zA-Z][^$ ]{0,80}\$"  # LaTeX
    r"|_{3,}"  # a blank to fill in
)
_NOT_ENGLISH = regex.compile(r"(?V1)\b(?=\p{Ll})\p{L}*[[ßãõøå\u0100-\u024f]--[œ]]\p{L}*")
_COMPATIBILITY_FORM = regex.compile(r"(?V1)[[[\p{Latin}\p{Common}\p{Han}]&&[\p{L}\p{S}\p{N}]]--[\0-\xff⁰-⁻⅐-⅞]]")
_PLAIN = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[®™]", ""),
        (r"(?<=\p{L})[´`ʼ](?=\p{L})", "'"),
        (r"<?\b(?:https?://(?:www\.)?|www\.)", ""),
        (r"(?<=\w\w)/(?=[.,]?(?: |$))", ""),
        (r"[_`]", " "),
        (r"[-=]+>", "→"),
    ]
]
_ELLIPSIS = r" *(?:…+\.?|\.(?: ?\.)+)"  # espeak-ng joins the words around one
_PAUSES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\"“”„«»()（）]", " "),
        (rf"{_ELLIPSIS} ?(?=[?!])|(?<=[?!]){_ELLIPSIS}", ""),
        (rf"{_ELLIPSIS} *$", "."),
        (rf"{_ELLIPSIS}[ ,]*| -+ |--+| [·•|] ", ", "),
        (r" +(?=[.,;:!?](?: |$))", ""),
        (r"^[ .,;:!?]+(?!\d)", ""),  # or it says "colon"
        (r"(\p{Sc}) ?(\d+(?:[.,]\d+)*)", r"\2 \1"),  # it reads a currency's sign where it stands
    ]
]


def find_unspeakable(sentence: str, locale: str) -> list[str]:
    """The parts of `sentence` that a Piper voice of this locale would pass over, spell out or read as words."""
    language = locale.partition("_")[0]
    if found := find_cues(sentence) + _UNREADABLE.findall(sentence):
        return found
    sentence = _plain(sentence, language).replace(" | ", " ")
    known = _SYMBOLS
    if language == "en":
        sentence, known = SYMBOL_IN_CONTEXT.sub(" ", sentence), known + ENGLISH_SYMBOLS
    symbols = [symbol for symbol in SYMBOL.findall(sentence) if symbol not in known]
    return _foreign_words(language).findall(sentence) + symbols


def find_mispronounced(sentence: str, locale: str) -> list[str]:
    """Words, other than names, whose letters show that they are not in an English voice's language."""
    return _NOT_ENGLISH.findall(sentence) if locale.startswith("en") else []


def pronounce(sentence: str, locale: str) -> str:
    """`sentence` as Piper must be given it."""
    language = locale.partition("_")[0]
    # The segmenter keeps a quotation whole, and its sentences are to keep their full stops.
    quoted = split_sentences(regex.sub(r"[“”„«»]|(?<!\d)\"|[()](?!\d|(?<=\d.))", " ", sentence), language)
    return " ".join(_pronounce_one(_plain(each, language), locale) for each in quoted)


def _pronounce_one(sentence: str, locale: str) -> str:
    language = locale.partition("_")[0]
    if language == "en":
        sentence = normalize_english(sentence, day_first=not locale.endswith("_US"))
    elif language in ("zh", "cmn"):
        sentence = wetext_normalize(sentence, "zh")
    for pattern, replacement in _PAUSES:
        sentence = pattern.sub(replacement, sentence)
    # espeak-ng would end the sentence at an abbreviation's full stop.
    return " ".join(regex.sub(r"(?<=\p{L})(?<!\b(?i:no))\.(?= +\w)", "", sentence).split())


def _plain(sentence: str, language: str) -> str:
    for pattern, replacement in _PLAIN:
        sentence = pattern.sub(replacement, sentence)
    sentence = _COMPATIBILITY_FORM.sub(lambda match: unicodedata.normalize("NFKC", match[0]), sentence)  # ℃, 𝐛𝐨𝐥𝐝
    if language != "vi":  # other voices spell a word that has such a letter, as Nguyễn does
        sentence = regex.sub(r"[\u1e00-\u1eff]", lambda match: unicodedata.normalize("NFD", match[0])[0], sentence)
    return sentence


@cache
def _foreign_words(language: str) -> "regex.Pattern[str]":
    """Every voice reads Latin letters, and names a Greek letter that stands alone, as in 2πr."""
    from langcodes import Language, standardize_tag

    script = Language.get(standardize_tag(language, macro=True)).maximize().script or "Latn"
    own = "".join(rf"\p{{scx={name}}}" for name in [*_SCRIPTS.get(script, [script]), "Latin", "Common"])
    foreign = rf"[[\p{{L}}\p{{Nd}}]--[{own}]]"
    return regex.compile(rf"(?V1)(?!\p{{Greek}}(?!\p{{Greek}})){foreign}(?:{foreign}|\p{{M}})*")
