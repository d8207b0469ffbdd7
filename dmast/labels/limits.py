"""The physical limits that a field's metadata imply."""

import math
import re
from collections.abc import Mapping

_SHARES = re.compile(r"fraction|relative.humidity|albedo|cloud.(cover|amount)|ice.(concentration|cover)")
_AMOUNTS = re.compile(r"precipitation|rainfall|snowfall|concentration|specific.humidity|thickness|wind.speed")
_SIGNED = re.compile(r"anomal|tendency|change|difference|trend|bias|minus|\blog|standardi[sz]ed|index")
_WHOLES = {"%": 100.0, "percent": 100.0, "1": 1.0, "(0 - 1)": 1.0, "fraction": 1.0}


def physical_limits(attrs: Mapping, valid: tuple[float, float]) -> tuple[float, float]:
    """The declared valid range, narrowed where the names say that the field is a share or an amount."""
    names = " ".join(str(attrs.get(key, "")) for key in ("standard_name", "long_name")).lower()
    low, high = -math.inf, math.inf
    if not _SIGNED.search(names):
        if _SHARES.search(names):
            low, high = 0.0, _WHOLES.get(str(attrs.get("units", "")).strip().lower(), math.inf)
        elif _AMOUNTS.search(names):
            low = 0.0
    return max(low, valid[0]), min(high, valid[1])
