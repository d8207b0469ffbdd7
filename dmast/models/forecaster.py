"""`Forecaster`: several fields some steps ahead, learning online."""

from typing import Any, Self

import numpy as np
import xarray as xr

from dmast.algebra.alto.regression import Exact, Sums
from dmast.algebra.alto.tucker import Tucker
from dmast.algebra.predict.cycles import Cycles, Terms
from dmast.algebra.predict.forecast import LEADS, Forecast, Past, Slab, predict_leads
from dmast.algebra.predict.local import Local
from dmast.algebra.predict.model import Design, Model
from dmast.algebra.predict.scores import Scores
from dmast.blocks.budget import Memory
from dmast.blocks.census import Extremes
from dmast.blocks.running import Progress
from dmast.errors import DmastError
from dmast.labels import Source, history_line, read
from dmast.labels.future import next_times
from dmast.labels.times import to_days
from dmast.models.filler import Filler
from dmast.models.predicting.budget import Job
from dmast.models.predicting.checks import check_count, checked_settings, lasting
from dmast.models.predicting.panel import Panel, named_like, numbered, panels_of
from dmast.models.predicting.results import choices_of, merged, rmse_of, scores_of
from dmast.models.predicting.stream import Stream, advance_stream, fit_stream, state_bytes
from dmast.models.predicting.survey import Rules, Survey
from dmast.models.records import RecordEstimator


class Forecaster(RecordEstimator):
    """Forecast stations or grids: cycles, each series' own autoregression, and ALTO on what those leave.

    What is None is chosen by rolling validation: `lags`, ALTO's `rank` (0 leaves ALTO out), its `ridge` in
    steps' worth of the predictors' mean square, and the Laplacian's weight `smoothing`. The Laplacian comes
    from the cells' positions, or from `similarity`: a matrix over the cells, or the name of one in the input.
    `forgetting` is the weight that the past keeps at each step.

    A fit reads its input up to five times, a slab of steps at a time within `memory`, and once if it fits.
    Gaps are filled by a `Filler` first; a store that dmast has filled is taken with its own fill.
    """

    _records = (
        *(Stream, Panel, Survey, Rules, Extremes, Filler, Forecast, Slab, Past, Scores),
        *(Cycles, Terms, Model, Design, Local, Exact, Sums, Tucker),
    )
    streams_: list[Stream]
    reading_: dict[str, Any]

    def __init__(
        self,
        *,
        lags: int | None = None,
        rank: int | None = None,
        ridge: float | None = None,
        smoothing: float | None = None,
        similarity: Any = None,
        forgetting: float = 1.0,
        memory: Memory = None,
    ) -> None:
        self.lags, self.rank, self.ridge = lags, rank, ridge
        self.smoothing, self.similarity = smoothing, similarity
        self.forgetting, self.memory = forgetting, memory

    def fit(self, source: Source, *, progress: Progress | None = None, **reading: Any) -> Self:
        """Choose and fit a model on a history. `reading` are the options of `dmast.fill` for reading it."""
        job, data = self._job(progress), numbered(read(source, **reading))
        self.streams_ = [
            fit_stream(panel, data, Rules.of(panel, data), job, self.lags, self.similarity)
            for panel in panels_of(data)
        ]
        self.reading_ = lasting(reading)
        return self

    def partial_fit(self, source: Source, **reading: Any) -> Self:
        """Take in the steps of `source` that are later than all before. Cells are matched by their labels.

        While the record is small it is kept, and the model is chosen again each time it has grown by half.
        """
        if not self._is_fitted():
            return self.fit(source, **reading)
        job, names = self._job(None), [name for stream in self.streams_ for name in stream.panel.names]
        last = self.streams_[0]
        data = read(named_like(source, names, last.panel.time), **self.reading_ | reading)
        if not set(names) & set(data.fields):
            raise DmastError(
                f"the input has {', '.join(data.fields)}, but the model forecasts {', '.join(names)}"
            )
        data = numbered(data, last.forecast.tail.days[-1] + 1)
        self.streams_ = [
            advance_stream(each, data, job, self.lags, self.similarity) for each in self.streams_
        ]
        return self

    def predict(self, steps: int = 1, *, history: str | None = None) -> xr.Dataset:
        """NAME and NAME_error, one standard deviation, at the `steps` after the last one taken in."""
        self._require_fitted()
        check_count("steps", steps, 1)
        job, parts = self._job(None), []
        size = sum(
            state_bytes(s.panel, job, self.lags) + 16 * steps * s.survey.seen.size for s in self.streams_
        )
        job.room(size, f"a forecast of {steps} steps")
        for stream in self.streams_:
            panel, found = stream.panel, stream.survey
            if stream.steps < 2:
                raise DmastError("one step does not tell how long a step is; give at least two")
            times = next_times(stream.recent.variables[panel.time][-24:], steps, stream.forecast.past.spacing)
            shape = (panel.variables, steps, panel.cells)
            values, errors = np.empty(shape, panel.dtype), np.empty(shape, np.float32)
            for lead, (value, error) in enumerate(predict_leads(stream.forecast, to_days(times))):
                values[:, lead : lead + 1] = found.spread(panel, value, clip=True)
                errors[:, lead : lead + 1] = found.spread(panel, error)
            line = history or history_line("dmast.Forecaster")
            parts.append(panel.label(values, errors, times, line, "forecast"))
        return merged(parts, self.choices_)

    @property
    def choices_(self) -> dict[str, dict[str, Any]]:
        """For each field: its cycles and lags, and ALTO's rank, patterns, ridge and smoothing."""
        self._require_fitted()
        choices: dict[str, dict[str, Any]] = {}
        for stream in self.streams_:
            model, cycles = stream.forecast.model, stream.forecast.cycles
            if model and cycles:
                own = choices_of(stream.panel, model.design, cycles.terms)
                choices |= {name: {"lags": model.design.lags} | chosen for name, chosen in own.items()}
        return choices

    @property
    def scores_(self) -> xr.Dataset:
        """`rmse` and `skill` by variable, estimator and lead, from the last rolling validation."""
        self._require_fitted()
        rmse = [rmse_of(s.panel, s.survey.seen, s.forecast.scores, "persistence") for s in self.streams_]
        return scores_of(rmse).assign_coords(lead=np.arange(1, LEADS + 1))

    def _job(self, progress: Progress | None) -> Job:
        if self.lags is not None:
            check_count("lags", self.lags, 1)
        return Job(
            checked_settings(self.rank, self.ridge, self.smoothing, self.forgetting), self.memory, progress
        )

    def _summary(self) -> str:
        names = ", ".join(name for stream in self.streams_ for name in stream.panel.names)
        series = sum(int(stream.survey.seen.sum()) for stream in self.streams_)
        return f"{names}; {series:,} series of {self.streams_[0].steps:,} steps"
