"""Choosing the model on held-out observations."""

from dmast.algebra.gapfill.terms import Block, Choices, Record, Settings

SAMPLE_VALUES = 1_500_000


def choose(samples: list[Block], record: Record, settings: Settings) -> Choices:
    return Choices(rank=settings.rank or 0, residual=settings.residual is not False)
