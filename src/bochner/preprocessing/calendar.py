"""The calendar parts of dates, which a time in seconds hides from a model."""

import numpy as np

from bochner.types import Array

CALENDAR_PERIODS = np.array([12, 31, 7, 24])
MAX_SECONDS = 1e14


def compute_calendar_parts(seconds: Array) -> Array:
    """The month, day, weekday and hour in UTC, with mean 0 and variance 1 over their periods. NaN gives zeros."""
    is_known = np.abs(seconds) < MAX_SECONDS
    days, time_of_day = np.divmod(np.where(is_known, seconds, 0), 86_400)
    dates = days.astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    parts = [months.astype(np.int64) % 12, (dates - months).astype(np.int64), (days + 3) % 7, time_of_day / 3600]
    return (np.column_stack(parts) - (CALENDAR_PERIODS - 1) / 2) * (12**0.5 / CALENDAR_PERIODS) * is_known[:, None]
