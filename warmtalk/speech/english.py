"""English prices, times, dates, units and titles, written out for Piper.

wetext supplies the words. It is given one expression at a time, because on whole sentences it also rewrites what
espeak-ng reads rightly ("1000" becomes "ten hundred", "I said NO." ends in "number"), and fails on some symbols.
"""

import unicodedata
from collections.abc import Callable
from functools import lru_cache

import regex
from regex import Match

ENGLISH_SYMBOLS = "<>^→←↔√∞∑¶⁰¹⁴⁵⁶⁷⁸⁹⅐⅑⅒⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"  # that have words in English alone
SYMBOL_IN_CONTEXT = regex.compile(r"(?<=[\w)])( ?)\*\1(?=[\w(])|~(?= ?[\d\p{Sc}])|(?<=\d)[′″]+")  # 2*3, ~5, 6′

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_START, _END = r"(?<![\w.,:/-])", r"(?![\w/-]|[.,:]\d)"  # of an expression that is no part of a longer one
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_CENTS = {"$": ("cent", "cents"), "€": ("cent", "cents"), "£": ("penny", "pence")}
_PERIODS = {"h": "hour", "hr": "hour", "wk": "week", "mo": "month", "yr": "year"}
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)"
)
_DAY, _YEAR = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?", r"(?:1[1-9]|20)\d\d"
_NUMBERED = r"(?i:war|chapter|part|act|scene|book|volume|section|article|phase|stage|type|class|level|grade|bowl)"
_MONARCH = r"(?:(?:King|Queen|Pope|Emperor|Tsar) \w+|Henry|Louis|Elizabeth|Charles|George|Edward|Richard|William|James)"

# Those that wetext lacks, or gets wrong.
_UNITS = {"m": "meter", "l": "liter", "L": "liter", "W": "watt", "V": "volt", "kWh": "kilowatt hour", "dB": "decibel"}
_UNITS |= {"sec": "second", "hr": "hour", "hrs": "hour", "yr": "year", "tsp": "teaspoon", "tbsp": "tablespoon"}
_UNITS |= {"μg": "microgram", "µg": "microgram"}  # the Greek letter, and the micro sign
_ABBREVIATIONS = {"Prof.": "Professor", "Ms.": "Miz", "Sen.": "Senator", "Jr.": "Junior", "Sr.": "Senior"}
_ABBREVIATIONS |= {"vs.": "versus", "vs": "versus", "e.g.": "for example", "i.e.": "that is", "Ph.D.": "PhD"}
_ABBREVIATIONS |= {"approx.": "approximately", "w/": "with", "w/o": "without"}
_ABBREVIATIONS |= {"Ave.": "Avenue", "Blvd.": "Boulevard", "Rd.": "Road"}


def normalize_english(sentence: str, day_first: bool) -> str:
    """`day_first` says how to read 03/04/2024."""
    if day_first:
        sentence = regex.sub(r"\b(\d\d?)/(0?[1-9]|1[0-2])/(\d{4})\b", _iso_date, sentence)
    normalized = sentence
    for pattern, replacement in _RULES:
        normalized = pattern.sub(replacement, normalized)
    # An abbreviation's full stop may have been the sentence's too.
    return f"{normalized}." if sentence.endswith(".") and not normalized.endswith(".") else normalized


@lru_cache(1024)
def wetext_normalize(expression: str, language: str = "en") -> str:
    import wetext  # loads its grammars, which a text of plain words never waits for

    try:
        return wetext.normalize(expression, lang=language)
    except AssertionError:  # which is how it says that no grammar matches
        return expression


def _written_out(match: Match) -> str:
    return wetext_normalize(match[0])


def _iso_date(match: Match) -> str:
    day, month, year = match.groups()
    return f"{year}-{month:0>2}-{day:0>2}"


def _digit_by_digit(match: Match) -> str:
    return ", ".join(" ".join(group) for group in regex.findall(r"\+?\d+", match[0]))


def _decade(match: Match) -> str:
    return regex.sub("y$", "ie", wetext_normalize(match[1])) + "s"


def _price(match: Match) -> str:
    sign, amount, scale = match["sign"], match["amount"], (match["scale"] or "").strip().lower()
    whole, _, decimals = amount.partition(".")
    has_cents = len(decimals) == 2 and sign in _CENTS and not scale
    amount, cents = (whole, int(decimals)) if has_cents else (amount.removesuffix(".00"), 0)
    is_one = amount == "1" and not scale
    currency = wetext_normalize(f"{sign}{1 if is_one else 2}").partition(" ")[2] or sign
    words = [amount, _SCALES.get(scale, scale), match["country"], currency]
    if cents:
        one, several = _CENTS[sign]
        change = f"{cents} {one if cents == 1 else several}"
        words = [change] if amount == "0" else [*words, "and", change]
    if per := match["per"]:
        words += ["per", _PERIODS.get(per, per)]
    return " ".join(filter(None, words))


def _measure(match: Match) -> str:
    amount, unit, per = match["amount"], match["unit"], match["per"]
    if (name := _unit_name(unit, plural=amount != "1")) is None:
        return match[0]
    if per:
        name += f" per {_unit_name(per, plural=False) or per}"
    return f"{amount} {name}"


def _unit_name(unit: str, plural: bool) -> str | None:
    if unit in _UNITS:
        return _UNITS[unit] + ("s" if plural else "")
    name = wetext_normalize(f"{2 if plural else 1} {unit}").partition(" ")[2]
    return None if name.lower() == unit.lower() else name


def _fraction(match: Match) -> str:
    numerator, denominator = int(match["numerator"]), int(match["denominator"])
    if not 0 < numerator < denominator or match[0] == "9/11":  # 24/7, 50/50
        return match[0].replace("/", " ")
    return wetext_normalize(match[0])


def _roman(numeral: str, ordinal: bool = False) -> str:
    import roman

    try:
        number = roman.fromRoman(numeral.upper())
    except roman.InvalidRomanNumeralError:
        return numeral
    if not ordinal:
        return str(number)
    return f"the {number}" + {1: "st", 2: "nd", 3: "rd"}.get(number if number < 20 else number % 10, "th")


_REWRITES: list[tuple[str, str | Callable[[Match], str]]] = [
    # Telephone numbers and dates come first, since their hyphens are no ranges.
    (rf"{_START}(?:\+\d{{1,3}}[ .-]|1-)?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{_END}", _digit_by_digit),
    (rf"{_START}(?:\+\d{{1,3}}|0\d{{2,4}})(?:[ -]\d{{2,8}}){{2,5}}{_END}|\+\d{{9,15}}", _digit_by_digit),
    (rf"{_START}\d{{3}}-\d{{4}}(?<!00){_END}", _digit_by_digit),
    (rf"{_START}(?:{_YEAR}-[01]\d-[0-3]\d|\d\d?/\d\d?/{_YEAR}|\d\d\.\d\d\.{_YEAR}){_END}", _written_out),
    (rf"{_START}(\d+)/(\d+)/(\d+){_END}", r"\1 \2 \3"),  # a date whose order or century is not known
    (r"(?<=\d) [-–] (?=[\d. +*/×-]{1,40}=)|(?<=^|[ (])[-−](?=\p{Sc}?\d)", " minus "),
    (rf"{_START}(\p{{Sc}})({_NUMBER})[-–]\1?(?=\d)", r"\2 to \1"),
    (rf"{_START}([\d.,:]{{1,20}}(?:%|s|st|nd|rd|th| ?[ap]m)?)(?:-| ?– ?| - )(?=\d[\d.,:]*+(?!-[\dA-Z]))", r"\1 to "),
    (rf"\b{_MONTH}\.? {_DAY}(?:,? {_YEAR})?{_END}(?! to \d)", lambda match: wetext_normalize(match[0].lower())),
    (rf"(?:\b[Tt]he )?{_START}({_DAY} {_MONTH}\b(?: {_YEAR})?)", lambda match: wetext_normalize(match[1].lower())),
    (rf"{_START}(\d\d?)\.([0-5]\d)(?= ?(?i:[ap]\.m\.|[ap]m\b))", r"\1:\2"),
    (rf"{_START}\d\d?:\d\d?(?::\d\d)?(?: ?(?i:[ap]\.m\.|[ap]m\b))?{_END}", _written_out),
    (r"(?<=\d) ?(?i:([ap])(?:\.m\.|m\b))", lambda match: f" {match[1].upper()}M"),
    (
        rf"(?:{_START}|['’])((?:1[1-9]|20)?[0-9]0)['’]?s\b(?<=(?:the|my|his|her|their|your) ...|['’]...|\d{{4}}.?s)",
        _decade,
    ),
    (
        rf"(?<=\b(?:(?i:in|since|from|until|year)|{_MONTH}|{_YEAR} to) ){_YEAR}{_END}|\b{_YEAR}(?= to \d+\b)",
        _written_out,
    ),
    (
        rf"(?:\b(?P<country>US|CA?|AU?|NZ|HK))?(?P<sign>[$€£¥₩]) ?(?P<amount>{_NUMBER})(?![,.]?\d)"
        r"(?P<scale>(?i:[kmbt]|bn| thousand| [mb]illion| trillion)\b)?(?:/(?P<per>[a-z]+))?",
        _price,
    ),
    (  # 1.5M and 3M users, but not 4K video or room 2B
        rf"{_START}(\d+\.\d+|\d+(?=M \p{{Ll}}))([KMB])\b",
        lambda match: f"{match[1]} {_SCALES[match[2].lower()]}",
    ),
    (r"\b(\d)['’′] ?(\d\d?)(?:[\"”″]|′′)?(?!\w)", r"\1 foot \2"),
    (r"(?<=\d)(?:″|′′)", " inches"),
    (r"(?<=\d)′", " feet"),
    (r"(?<=\d) ?x ?(?=\d)", " by "),
    (
        rf"{_START}(?P<amount>{_NUMBER})(?!m\b(?!/)) ?"  # 5m may be meters, minutes or millions
        r"(?P<unit>°[CF]|[a-zA-Zµμ]{1,4}[²³]?)(?:/(?P<per>[a-zA-Z]+))?(?![\w'’])",
        _measure,
    ),
    (r" ?([¼-¾⅐-⅞])", lambda match: " " + unicodedata.normalize("NFKC", match[1]).replace("⁄", "/")),
    (rf"{_START}(?:\d+ )?(?P<numerator>\d\d?)/(?P<denominator>\d\d?){_END}", _fraction),
    (r"(?<=^| )\.(?=\d)", "point "),
    (rf"(?<=\b{_MONARCH} )[IVX]{{2,}}\b|(?<=\b{_MONARCH} )V\b", lambda match: _roman(match[0], ordinal=True)),
    (
        rf"(?<=\b{_NUMBERED} )(?:[IVXL]{{2,}}|V)\b|(?<=\b(?=\p{{Lu}}){_NUMBERED} )I\b(?!['’])",
        lambda match: _roman(match[0]),
    ),
    (r"(?<=\b(?:\p{Ll}+|An|The) )IV\b", "I.V"),
    (r"\b(?:[IVX]{2,}|i{2,3}|iv|vi{2,3})\b", lambda match: _roman(match[0])),  # or it says "Roman two"
    (r"(?<!\w)(?:" + "|".join(map(regex.escape, _ABBREVIATIONS)) + r")(?!\w)", lambda match: _ABBREVIATIONS[match[0]]),
    (r"(?:\b[Nn]o\.|#) ?(?=\d)", "number "),
    (r"(?<![\w.])(pp?)\. ?(?=\d)", lambda match: "page " if match[1] == "p" else "pages "),
    (r"(?<=\w \p{Lu}\p{Ll}+ )St\.(?! \p{Lu})", "Street"),  # before a name it is Saint, as espeak-ng reads it
    (r"\bFig\. ?(?=\d)", "Figure "),
    (r"\b(?:Dr|Mrs?|Mt|Gen|Gov|Rev|Capt|Col|Lt|Sgt)\.(?= \p{Lu})", _written_out),
    (r"(?:²|\^2\b)(?![⁰¹²³⁴-⁹]|\.\d)(?<![⁰¹²³⁴-⁹].)", " squared "),
    (r"(?:³|\^3\b)(?![⁰¹²³⁴-⁹]|\.\d)(?<![⁰¹²³⁴-⁹].)", " cubed "),
    (r"\^|(?<=[\d)])(?<![⁰¹²³⁴-⁹])(?=[⁰¹²³⁴-⁹])", " to the power of "),
    (r"[⁰¹²³⁴-⁹]", lambda match: str("⁰¹²³⁴⁵⁶⁷⁸⁹".index(match[0]))),
    (r"\*", " times "),
    (r"~", " about "),
    (r"<=", " ≤ "),
    (r">=", " ≥ "),
    (r"!=", " ≠ "),
    (r"<", " less than "),
    (r">", " greater than "),
    (r"→", " to "),
]
_RULES = [(regex.compile(pattern), replacement) for pattern, replacement in _REWRITES]
