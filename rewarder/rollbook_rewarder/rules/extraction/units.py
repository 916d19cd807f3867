"""Units of measure: which words are units, and which spellings mean the same one.

Units are never converted. A task that asks for centimetres is not answered in metres.
"""

import re

Unit = tuple[str, ...]

# A symbol, whose case counts, and then its names, whose case and plural do not.
_TABLE = """
    % percent pct | ° degree deg | rad radian | C celsius centigrade | F fahrenheit | K kelvin
    $ dollar usd buck | € euro eur | £ gbp | ¥ yen yuan | ₹ rupee | ¢ cent
    m meter metre | km kilometer kilometre km | cm centimeter centimetre cm
    mm millimeter millimetre | ly lightyear | pc parsec | qt quart | pint pint | bar bar
    μm micrometer micrometre micron | nm nanometer nanometre | dm decimeter | Å angstrom
    in inch inches | ft foot feet | yd yard | mi mile | ha hectare | acre acre
    g gram | kg kilogram kilo kg | mg milligram | μg microgram | lb pound lb | oz ounce
    ton ton tonne | L liter litre l | mL milliliter millilitre ml | gal gallon | cup cup
    s second sec | ms millisecond | μs microsecond | ns nanosecond | min minute min | h hour hr
    day day | week week | month month | yr year yr | am am | pm pm
    N newton | kN kilonewton | J joule | kJ kilojoule | MJ megajoule | mJ millijoule
    cal calorie | kcal kilocalorie | eV electronvolt | keV | MeV | GeV | erg erg
    W watt | mW milliwatt | kW kilowatt | MW megawatt | GW gigawatt | kWh
    V volt | mV millivolt | kV kilovolt | A ampere amp | mA milliampere | Ω ohm | kΩ | T tesla
    Hz hertz | kHz kilohertz | MHz megahertz | GHz gigahertz | dB decibel
    Pa pascal | kPa kilopascal | MPa megapascal | atm atmosphere | psi | mol mole | mmol | M molar
    bit bit | B byte | kB kilobyte | MB megabyte | GB gigabyte | TB terabyte | Mb | Gb
    dozen dozen | unit unit | decade decade | century century centuries | Wb weber
    Gy | Sv | Bq | rpm
"""
_ROWS = [row.split() for row in re.split(r"[|\n]", _TABLE) if row.strip()]
_PREFIXED = ("F", "H", "C", "V", "A", "W", "J", "N", "T", "M", "L", "Ω", "Pa", "Hz", "eV", "mol")
_SYMBOLS = {row[0] for row in _ROWS} | {prefix + unit for prefix in "pnμmkMG" for unit in _PREFIXED}
_NAMES = {name: row[0] for row in _ROWS for name in row[1:]}
_SHORT_FOR = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "cc": "cm^3"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}
_PART = re.compile(r"\^\{?(-?\d)\}?|/|[°%$€£¥₹¢]|[^\W\d_]+|[^\s.*·()]")
CURRENCIES = "$€£¥₹¢"


def is_unit(word: str) -> bool:
    """Return whether the whole word is a unit, such as `cm^2`, `km/h` or `dollars`."""
    parts = [part[0] for part in _PART.finditer(word)]
    return bool(parts and _symbol(parts[0])) and all(
        part[0] in "^/" or _symbol(part) for part in parts
    )


def leading_unit(words: str) -> Unit:
    """Return the unit with which these words begin, as sorted symbols with their powers."""
    words = re.sub(r"\b(?:mph|km?ph|cc)\b", lambda short: _SHORT_FOR[short[0]], words)
    words = re.sub(r"\blight[- ](?=year)", "light", words)
    powers: dict[str, int] = {}
    last = None  # the latest symbol
    sign, power = 1, 1
    is_joined = True
    for part in _PART.finditer(words):
        word = part[0].lower()
        if last and (part[1] or word in _POWERS_AFTER):
            powers[last] += sign * (int(part[1] or _POWERS_AFTER[word]) - 1)
        elif word in ("/", "per") and last:
            sign, is_joined = -1, True
        elif word in _POWERS:
            power = _POWERS[word]
        elif (symbol := _symbol(part[0])) and not _is_preposition(part, is_joined):
            powers[symbol] = powers.get(symbol, 0) + sign * power
            last, power, is_joined = symbol, 1, False
        else:
            break
    return tuple(sorted(name if n == 1 else f"{name}^{n}" for name, n in powers.items()))


def units_agree(one: Unit, other: Unit) -> bool:
    """Either side may leave its unit out, or the scale of its degrees, or what a price is for."""
    one, other = _essential(one), _essential(other)
    if not one or not other or one == other:
        return True
    return any(a == ("°",) and b in (("C",), ("F",)) for a, b in ((one, other), (other, one)))


def _essential(unit: Unit) -> Unit:
    if currency := tuple(name for name in unit if name in CURRENCIES):
        return currency
    return tuple(name for name in unit if name != "°") or unit


def _symbol(word: str) -> str | None:
    if word in _SYMBOLS:
        return word
    name = word.lower()
    singular = name.removesuffix("s") if len(name) > 2 else name
    return _SHORT_FOR.get(name) or _NAMES.get(name) or _NAMES.get(singular)


def _is_preposition(part: re.Match[str], is_first: bool) -> bool:
    """Tell "8 in" from "8 in total" and "8 cm in length"."""
    return part[0] == "in" and (not is_first or bool(re.match(r" \w", part.string[part.end() :])))
