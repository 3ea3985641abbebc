"""What people mean by a switch or an amount, where Patroni reads something else."""

import re
from collections.abc import Mapping

Units = Mapping[str, float]

_SWITCHES = dict.fromkeys(("on", "true", "t", "yes", "y", "1"), True)
_SWITCHES |= dict.fromkeys(("off", "false", "f", "no", "n", "0"), False)
_AMOUNT = re.compile(r"([-+]?[0-9]{1,24}(?:\.[0-9]{1,24})?)\s*([a-z]*)")
_OTHER_NAMES = {
    **{f"{prefix}{suffix}": f"{prefix}b" for prefix in "kmgt" for suffix in ("", "ib")},
    "sec": "s",
}


def switch(typed: str) -> bool | None:
    return _SWITCHES.get(typed.strip().lower())


def has_leading_zero(typed: str) -> bool:
    return bool(re.match("[-+]?0[0-9]", typed))


def amount(typed: str, units: Units) -> float | None:
    """A decimal number, with a unit in any case of letters."""
    if not (match := _AMOUNT.fullmatch(typed.lower())):
        return None
    scales = {"": 1, **{unit.lower(): scale for unit, scale in units.items()}}
    unit = "min" if match[2] == "m" and "min" in scales else _OTHER_NAMES.get(match[2], match[2])
    if unit not in scales:
        return None
    value = round(float(match[1]) * scales[unit], 6)
    return int(value) if value == int(value) else value
