"""When messages were sent: their times, however the dates are spelled."""

import re
from calendar import timegm
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import dateutil.parser  # type: ignore[import-untyped]

HALF_DAY = r"\s?(?:([AaPp])\.?\s?[Mm]\b\.?)?"
# A clock may have dots only at the end, since dates have them too.
_CLOCK = re.compile(rf"(\d\d?)(?::|[.h](?=\d\d(?:\.\d\d)?\D*$))(\d\d)(?:[:.](\d\d(?:\.\d+)?))?{HALF_DAY}")
_ORDERS = (False, False), (True, False), (False, True)  # is the day first, is the year first


def in_seconds(stamps: Sequence[str], fuzzy: bool) -> list[float] | None:
    """Return the times as seconds, or None if one cannot be read. `fuzzy` passes over unknown words.

    Whether 03/02 is in March or February follows from the others: the reading with the smallest leaps wins.
    """
    split = [_day_and_time(stamp) for stamp in stamps]
    days = dict.fromkeys(day for day, _ in split)  # dateutil is slow, so it reads each day only once
    readings = []
    for day_first, year_first in _ORDERS:
        with suppress(ValueError, OverflowError):
            readings.append({day: _midnight(day, day_first, year_first, fuzzy) if day else 0 for day in days})
    best = min(readings, key=lambda each: sum(abs(b - a) for a, b in pairwise(each.values())), default=None)
    return [best[day] + seconds for day, seconds in split] if best else None


def _day_and_time(stamp: str) -> tuple[str, float]:
    """Return the stamp with its clock set to midnight, which many share, and the seconds since then."""
    if re.fullmatch(r"\d{1,20}(\.\d+)?", stamp):
        seconds = float(stamp)
        while seconds > 1e11:  # milliseconds since 1970, or finer
            seconds /= 1000
        counts_days = "." in stamp and 20_000 < seconds < 80_000  # as a spreadsheet does, from 1900
        return "", seconds * 24 * 3600 if counts_days else seconds
    clock = _CLOCK.search(stamp)
    if not clock:
        return stamp, 0
    hour = int(clock[1])
    if clock[4]:
        hour = hour % 12 + (12 if clock[4] in "Pp" else 0)
    return stamp.replace(clock[0], "00:00 "), 3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0)


def _midnight(day: str, day_first: bool, year_first: bool, fuzzy: bool) -> int:
    if not re.search(r"[1-9]", day):
        raise ValueError("a time without a date")
    order = dateutil.parser.parserinfo(day_first and not re.match(r"\d{4}", day), year_first)
    found = dateutil.parser.parse(day, order, default=datetime(2000, 1, 1), fuzzy=fuzzy, tzinfos=lambda _, zone: zone)
    return timegm(found.utctimetuple())
