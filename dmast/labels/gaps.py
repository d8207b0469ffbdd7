"""Which values are gaps, beyond those that xarray masks by itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
# What NetCDF leaves in values that were never written. It defines none for single bytes.
_DEFAULT_FILLS = {"i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295, "i8": -9223372036854775806}
_DEFAULT_FLOAT_FILL = 9.969209968386869e36


@dataclass(frozen=True)
class GapRule:
    """The valid range and the markers of gaps of one variable of one file, in decoded units."""

    low: float = -np.inf
    high: float = np.inf
    markers: tuple[float, ...] = ()
    resolution: float = 0.0  # the step between packed values

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Floating-point values with NaN in every gap. The input is not changed, and seldom copied."""
        values = values.astype(float_type(values.dtype), copy=False)
        if values.size == 0:
            return values
        least, most = float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))
        slack, largest = self.resolution / 2, float(np.finfo(values.dtype).max)
        low, high = max(self.low - slack, -largest), min(self.high + slack, largest)
        if least < low or most > high:
            values = np.where((values < low) | (values > high), np.nan, values)
        for marker in self.markers:
            # A marker typed in decimal, or kept in another precision, differs in its last digits.
            reach = max(slack, abs(marker) * (1e-5 if abs(marker) > 1e15 else 1e-7))
            if least - reach <= marker <= most + reach:
                start, stop = max(marker - reach, -largest), min(marker + reach, largest)
                values = np.where((values >= start) & (values <= stop), np.nan, values)
        return values


def float_type(dtype: np.dtype) -> np.dtype:
    """The narrowest of float32 and float64 that holds the values of `dtype`."""
    return np.result_type(dtype, np.float32).newbyteorder("=")


def gap_rule(variable: xr.Variable, missing: Sequence[float] = ()) -> GapRule:
    """Read the rule from a decoded variable's attributes and encoding, with the user's own markers."""
    encoding = variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    scale = float(np.ravel(encoding.get("scale_factor", 1.0))[0])
    offset = float(np.ravel(encoding.get("add_offset", 0.0))[0])
    packed = stored.kind in "iu" and (scale, offset) != (1.0, 0.0)

    markers = [_DEFAULT_FLOAT_FILL, *missing]
    if packed:  # users read a marker off either the raw or the decoded numbers
        markers += [value * scale + offset for value in missing if float(value).is_integer()]
    if encoding.get("_FillValue") is None and stored.str[1:] in _DEFAULT_FILLS:
        markers.append(_DEFAULT_FILLS[stored.str[1:]] * scale + offset)

    attrs = variable.attrs
    bounds = np.ravel(attrs.get("valid_range", ()))
    declared = bounds if bounds.size == 2 else (attrs.get("valid_min"), attrs.get("valid_max"))
    limits = [-np.inf, np.inf]
    for side, bound in enumerate(declared):
        number = np.asarray(bound).flat[0]
        kind = np.asarray(number).dtype
        if kind.kind not in "iuf":
            continue
        if kind.kind != "f" and kind.itemsize <= 4 and stored.kind == "f" and "dtype" not in encoding:
            continue  # in packed units, but arithmetic on the variable has dropped its scale and offset
        if kind.kind == "i" and number < 0 and str(encoding.get("_Unsigned")).lower() == "true":
            number = int(number) + 2 ** (8 * stored.itemsize)
        if kind.kind == "f" and stored.kind != "f" and not _is_packed_bound(declared, stored, packed):
            limits[side] = float(number)
        else:
            limits[side if scale > 0 else 1 - side] = float(number) * scale + offset
    return GapRule(limits[0], limits[1], tuple(markers), abs(scale) if packed else 0.0)


def _is_packed_bound(declared: Sequence | np.ndarray, stored: np.dtype, packed: bool) -> bool:
    """Whether a range of floats is in packed units all the same: it then ends where the type does."""
    numbers = [float(np.ravel(bound)[0]) for bound in declared if bound is not None]
    whole = all(number.is_integer() for number in numbers)
    return packed and whole and np.iinfo(stored).max - 2 <= max(numbers) <= np.iinfo(stored).max
