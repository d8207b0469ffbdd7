"""The subgroup of a store that holds its model."""

from typing import TYPE_CHECKING, Any

from dmast.models.saving import write_state

if TYPE_CHECKING:
    from dmast.store.output import Output


def write_model(output: "Output", filler: Any) -> None:
    """Keep a fitted Filler, whose tiles are on `output.shelf`, with the result. NetCDF holds no model."""
    if not output.netcdf:
        description, arrays = filler.state()
        write_state(output.model, "Filler", {"description": description, "arrays": arrays})
