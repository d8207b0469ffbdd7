"""The size that a classic NetCDF file must have, from its header. No NetCDF library reports it."""

from math import prod

_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}


def classic_size(path: str) -> int:
    """The offset at which the last value of a CDF-1, CDF-2 or CDF-5 file ends."""
    with open(path, "rb") as file:
        version = file.read(4)[3]

        def number(width: int = 8 if version == 5 else 4) -> int:
            return int.from_bytes(file.read(width), "big", signed=True)

        def skip(size: int) -> None:
            file.seek(size + -size % 4, 1)

        def entries() -> range:
            number(4)  # the list's tag
            return range(number())

        def skip_attributes() -> None:
            for _ in entries():
                skip(number())
                skip(_TYPE_BYTES[number(4)] * number())

        records = number()
        lengths = []
        for _ in entries():
            skip(number())
            lengths.append(number())
        skip_attributes()
        end, per_record = 0, []
        for _ in entries():
            skip(number())
            shape = [lengths[number()] for _ in range(number())]
            skip_attributes()
            size = _TYPE_BYTES[number(4)] * prod(length or 1 for length in shape)
            number()  # the padded size, which overflows for large variables
            begin = number(4 if version == 1 else 8)
            if shape[:1] == [0]:
                per_record.append((begin, size))
            else:
                end = max(end, begin + size)
    # Records are padded to four bytes, unless they hold one variable only.
    stride = sum(size + (-size % 4 if len(per_record) > 1 else 0) for _, size in per_record)
    return max([end, *(begin + (records - 1) * stride + size for begin, size in per_record if records > 0)])
