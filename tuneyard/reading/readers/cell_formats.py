"""A spreadsheet's value as its number format shows it, in English. What the viewer's region decides is ISO 8601."""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.', re.IGNORECASE | re.DOTALL
)
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}


class UnknownFormatError(Exception):
    """One with conditions or fractions."""


def shown(value: float | Moment, number_format: str) -> str:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(_REGIONAL.get(number_format, number_format)):
        if token == ";":
            sections.append([])
        elif token.startswith(("[<", "[>", "[=")):
            raise UnknownFormatError
        else:
            sections[-1].append(token)
    if isinstance(value, Moment):
        return _moment(value, sections[0])
    number = Decimal(f"{value:.15g}")  # Spreadsheets keep 15 digits.
    index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    text = _number(abs(number), sections[index]).strip()
    return f"-{text}" if number < 0 and index == 0 and re.search("[1-9]", text) else text


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency and its region, as in [$€-407].
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "_", "*")):  # Colours and padding.
        return ""
    return token[1:-1] if token.startswith('"') else token.removeprefix("\\")


def _number(number: Decimal, tokens: list[str]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        general = f"{number:f}" if Decimal("1e-9") <= number < Decimal("1e15") else f"{float(number):.15G}"
        return "".join(general if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    if "/" in tokens and "?" in tokens:
        raise UnknownFormatError
    number *= 100 ** tokens.count("%")
    exponent = ""
    if (mark := next((at for at, token in enumerate(tokens) if token.lower() in ("e+", "e-")), None)) is not None:
        if sum(token in _DIGITS for token in tokens[: tokens.index(".") if "." in tokens else mark]) != 1:
            raise UnknownFormatError
        digits = sum(token in _DIGITS for token in tokens[:mark])
        number = Context(prec=digits, rounding=ROUND_HALF_UP).plus(number)
        power = number.adjusted() if number else 0
        sign = "-" if power < 0 else "+" * tokens[mark].endswith("+")
        exponent = f"{tokens[mark][0]}{sign}{abs(power):0{tokens[mark:].count('0')}}"
        number, tokens, places = number.scaleb(-power), tokens[:mark], places[:digits]
    while tokens[places[-1] + 1 : places[-1] + 2] == [","]:  # Each stands for a thousand.
        number, tokens = number / 1000, tokens[: places[-1] + 1] + tokens[places[-1] + 2 :]
    point = tokens.index(".") if "." in tokens else len(tokens)
    decimals = [token for token in tokens[point:] if token in _DIGITS]
    whole, _, fraction = f"{number.quantize(Decimal(1).scaleb(-len(decimals)), context=_EXACT):f}".partition(".")
    left = iter(fraction.rstrip("0"))
    after = (next(left, "0" * (token == "0")) if token in _DIGITS else _literal(token) for token in tokens[point:])
    return _whole_part(whole, tokens[:point]) + "".join(after) + exponent


def _whole_part(whole: str, tokens: list[str]) -> str:
    """Digits fill their places from the right, and the first place takes all that are left."""
    digits = whole.lstrip("0").zfill(tokens.count("0"))
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    pieces = [_literal(token) for token in tokens]
    if not places:
        return "".join(pieces) + digits
    if "," in tokens[places[0] : places[-1]]:
        pieces[places[0] : places[-1] + 1] = [re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)]
        return "".join(pieces)
    for place in reversed(places[1:]):
        digits, pieces[place] = digits[:-1], digits[-1:]
    pieces[places[0]] = digits
    return "".join(pieces)


def _moment(value: Moment, tokens: list[str]) -> str:
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        value = start + value
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(start, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    codes = [token.lower() for token in tokens]
    if not any(code.startswith("s") and "." in code for code in codes):
        value = (value + datetime.timedelta(milliseconds=500)).replace(microsecond=0)
    hour = (value.hour - 1) % 12 + 1 if {"am/pm", "a/p"} & set(codes) else value.hour
    units = {at: code.strip("[]")[0] for at, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+(\.0+)?\]?", code)}

    def piece(at: int, code: str) -> str:
        if code in ("am/pm", "a/p"):
            return tokens[at].split("/")[value.hour >= 12]
        if at not in units:
            return _literal(tokens[at])
        unit, width = units[at], code.count(units[at])
        if code.startswith("["):
            return f"{int((value - start).total_seconds()) // _UNIT_SECONDS[unit]:0{width}}"
        before = [each for place, each in units.items() if place < at][-1:]
        after = [each for place, each in units.items() if place > at][:1]
        if unit == "m" and width <= 2 and (before == ["h"] or after == ["s"]):
            return f"{value.minute:0{width}}"
        if unit == "y":
            return str(value.year) if width > 2 else f"{value.year % 100:02}"
        if unit in "md" and width > 2:
            name = calendar.month_name[value.month] if unit == "m" else calendar.day_name[value.weekday()]
            return name[: {3: 3, 5: 1}.get(width)]
        fraction = f".{value.microsecond:06}"[: len(code) - width]
        return f"{ {'m': value.month, 'd': value.day, 'h': hour, 's': value.second}[unit]:0{width}}{fraction}"

    return "".join(piece(at, code) for at, code in enumerate(codes)).strip()
