"""The forecaster's parameters and interface. `long_forecasting.py` and `wide_forecasting.py` implement it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from bochner.data.config import ModelConfig
from bochner.data.schema import Schema
from bochner.docstrings import document, parameter
from bochner.errors import BochnerError
from bochner.inputs.conversion import to_rows
from bochner.models import long_forecasting, wide_forecasting
from bochner.models.base import FITTED_ESTIMATOR, Estimator, declare_parameters
from bochner.models.registry import get_model_class
from bochner.models.regressor import Regressor
from bochner.preprocessing.preprocessor import Preprocessor
from bochner.timeseries.backtest import summarize_backtest
from bochner.timeseries.direct import Autoregression
from bochner.types import Array, ArrayLike, Features

DEFAULT_COVERAGE = 0.9
_EXOGENOUS = (
    "array, frame, Dataset, Split or None: With `time`, the long table. Otherwise the exogenous inputs, a row for each "
    "time. A store has the series too."
)
_SERIES = (
    "array-like or str, default=None: With `time`, the target's name or values. Otherwise the series, of shape "
    "(times,) or (times, series), earliest first."
)
_COVERAGE = "float, default=None: With `time`, the fraction of values that the intervals should hold. By default 0.9."
_LONG_TABLE_LSSVM_PARAMETERS = {"n_basis": 1024, "target_statistics": False}  # it fits only residuals
_LONG_TABLE_PARAMETERS = ("series_id", "frequency", "seasons", "fill_value", "power")
_REGRESSORS = ("lssvm", "hybrid", "mlp")


@dataclass(frozen=True, kw_only=True)
class ForecasterConfig(ModelConfig):
    regressor: Literal["lssvm", "hybrid", "mlp"] | Any = parameter("lssvm", "A name, or one of Bochner's regressors.")
    params: dict[str, Any] | None = parameter(None, "The regressor's parameters.")
    lags: PositiveInt = parameter(4, "The number of past values that a prediction uses.")
    pooled: bool = parameter(False, "Whether each series sees only its own past, and all share one model.")
    inputs: list[str] | None = parameter(
        None, "The exogenous columns. By default none of a store or a long table, and all of another frame."
    )
    horizon: PositiveInt = parameter(10, "The number of steps that `evaluate` forecasts, and with `time` the most.")
    time: str | None = parameter(None, "The column of timestamps or numbers, in a long table. The rest apply with it.")
    series_id: str | None = parameter(None, "The column that names each row's series.")
    frequency: str | PositiveFloat | None = parameter(
        None, "The step between rows, such as '15min', 'h', 'D', 'B', 'W', 'M', 'Q' or 'Y'. By default it is detected."
    )
    seasons: list[Annotated[int, Field(ge=2)]] | None = parameter(
        None, "The numbers of steps in the seasonal cycles. By default the day, week or year, as `frequency` suggests."
    )
    fill_value: FiniteFloat | None = parameter(None, "The target at a step without a row. By default it is unknown.")
    power: Annotated[float, Field(gt=0, le=1)] | None = parameter(
        None, "The target is modeled as this power of it. By default the one that equalizes its variance."
    )
    max_windows: PositiveInt = parameter(50_000, "The most pairs of an origin and a step that are trained on.")

    def check_wide_table_parameters(self) -> None:
        if given := [name for name in _LONG_TABLE_PARAMETERS if getattr(self, name) is not None]:
            raise BochnerError(f"{given[0]} applies to a long table. Set `time`, the name of its time column.")

    def build_regressor(self) -> Any:
        if isinstance(self.regressor, Regressor):
            return clone(self.regressor).set_params(**self.params or {})
        if self.regressor not in _REGRESSORS:
            raise BochnerError(f"regressor is one of {', '.join(_REGRESSORS)}, or one of Bochner's regressors.")
        shared = {"scale": self.scale, "random_state": self.random_state, "verbose": self.verbose}
        defaults = _LONG_TABLE_LSSVM_PARAMETERS if self.time and self.regressor == "lssvm" else {}
        return get_model_class(self.regressor, "regression").from_parameters(shared | defaults | (self.params or {}))


@declare_parameters(ForecasterConfig)
class Forecaster(Estimator[ForecasterConfig]):
    """Forecasts series from their past values, and from exogenous inputs whose future is known.

    With `time`, it takes a long table with a row for each series and time, and adds seasonal lags, calendar features
    and intervals. Without, it takes a column for each series, and predicts all of them from their last `lags` values.

    Attributes
    ----------
    regressor_ : estimator
        The regressor, fitted to lagged windows.
    series_names_ : list of str
        The names of the series. Of a store or a long table, they are its targets.
    frequency_, seasons_ : str or float, and list of int
        With `time`, the frequency and the seasonal cycles that were used.

    Examples
    --------
    >>> series = np.sin(np.arange(300) / 7)
    >>> bochner.Forecaster(params={"n_basis": 64}).fit(None, series).forecast(5).shape
    (5, 1)
    >>> table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=300), "sales": series})
    >>> model = bochner.Forecaster(time="day", horizon=7, params={"n_basis": 64}).fit(table, "sales")
    >>> list(model.forecast())
    ['day', 'step', 'prediction', 'lower', 'upper']
    """

    series_names_: list[str]
    lags: int
    pooled: bool
    horizon: int
    time: str | None
    series_id: str | None
    fill_value: float | None
    autoregression_: Autoregression  # only with `time`
    preprocessor_: Any = None  # of the exogenous inputs, if they have column names
    last_: Any = None  # the latest `lags` rows of the series and of the inputs

    @property
    def frequency_(self) -> str | float:
        return self.autoregression_.layout.frequency.name

    @property
    def seasons_(self) -> list[int]:
        return list(self.autoregression_.layout.seasons)

    def require_time_column(self, feature: str) -> None:
        if not self.time:
            raise BochnerError(f"{feature} needs a forecaster that was fitted with `time`, the name of a time column.")

    def resolve_coverage(self, coverage: float | None) -> float | None:
        """By default a regressor without held-out rows gives no intervals, instead of an error."""
        return DEFAULT_COVERAGE if coverage is None and self.regressor_.error_quantiles_ else coverage

    def fit_input_preprocessor(self, X: Features) -> None:
        rows, _ = to_rows(self.input_spec, X)
        preprocessor = Preprocessor.from_rows(rows, rows.compute_statistics(), scale=False)
        self._store_input_spec(replace(self.input_spec, preprocessor=preprocessor), rows)

    def build_input_encoder(self, schema: Schema) -> Callable[[Array], Array]:
        """The function from blocks of a table to the exogenous inputs."""
        if self.preprocessor_:
            return self.preprocessor_.build_encoder(schema, np.float64).encode_dense
        if self.input_count:
            raise BochnerError("The model was fitted to arrays, so its exogenous inputs cannot be matched by name.")
        return lambda X: np.empty((len(X), 0))

    @property
    def input_count(self) -> int:
        """The number of encoded exogenous inputs, once fitted."""
        return self.last_[1].shape[1] if self.last_ else 0

    @document(FITTED_ESTIMATOR, X=_EXOGENOUS, y=_SERIES)
    def fit(self, X: Features, y: ArrayLike | None = None) -> Self:
        """Fit the regressor to lagged windows. It validates on the latest ones."""
        with self._begin_fit() as config:
            if config.time:
                long_forecasting.fit_long_table(self, config, X, y)
            else:
                config.check_wide_table_parameters()
                wide_forecasting.fit_wide_table(self, config, X, y)
            self.dtype_ = "float64"
        return self

    @document(
        "DataFrame or ndarray: With `time`, a row for each series and step. Otherwise of shape (steps, series).",
        steps="int, default=None: The number of times to forecast. By default all of `future`, or else `horizon`.",
        future="array or frame, default=None: The exogenous inputs for those times, with any `time` and `series_id`.",
        X=_EXOGENOUS,
        y=_SERIES,
        coverage=_COVERAGE,
    )
    def forecast(
        self,
        steps: int | None = None,
        future: ArrayLike | None = None,
        X: Features = None,
        y: ArrayLike | None = None,
        coverage: float | None = None,
    ) -> Any:
        """Forecast each series after the training rows, or after the history `X, y`."""
        check_is_fitted(self)
        if self.time:
            history = self.autoregression_.history if X is None else long_forecasting.load_panel(self, X, y)
            table = None if future is None else long_forecasting.read_future(self, future)
            return long_forecasting.forecast_panel(self, history, steps, table, self.resolve_coverage(coverage))
        if coverage is not None:
            self.require_time_column("coverage")
        return wide_forecasting.forecast_wide_table(self, steps, future, X, y)

    @document(
        "DataFrame: A row for each series, origin and step, with `actual`, `prediction`, `lower`, `upper`, "
        "`seasonal_naive` and `mase_scale`.",
        X="frame, Dataset or Split: The long table, with the history before `start`.",
        y="array-like or str, default=None: The target's name or values. By default the fitted column.",
        start="timestamp or number, default=None: The first time to forecast. By default the first after training.",
        stride="int, default=None: The steps between origins. By default 1, or more to stay within 500,000 forecasts.",
        refits="int, default=0: The number of periods, each forecast by a new fit to all earlier rows. 0 keeps this.",
        coverage=_COVERAGE,
    )
    def backtest(
        self,
        X: Features,
        y: ArrayLike | None = None,
        *,
        start: Any = None,
        stride: int | None = None,
        refits: int = 0,
        coverage: float | None = None,
    ) -> pd.DataFrame:
        """Forecast `horizon` steps from rolling origins, beside the seasonal naive forecast. It needs `time`."""
        check_is_fitted(self)
        self.require_time_column("A backtest")
        with self.use_execution_context():
            panel = long_forecasting.load_panel(self, X, y)
            return long_forecasting.backtest_panel(self, panel, start, stride, refits, self.resolve_coverage(coverage))

    @document(
        "dict: With `time`, the MASE and MAE of the model and of the seasonal naive forecast, and the coverage of 90% "
        "intervals. Otherwise the RMSE of the model and of persistence. Both overall and by step.",
        X=_EXOGENOUS,
        y=_SERIES,
        start="int or timestamp, default=None: The first time to forecast. With `time`, as in `backtest`. Otherwise a "
        "row number: by default 0, or of a whole store the first test row.",
    )
    def evaluate(self, X: Features, y: ArrayLike | None = None, start: Any = None) -> dict[str, Any]:
        """Backtest forecasts up to `horizon` steps ahead, from every time after `start`."""
        check_is_fitted(self)
        if self.time:
            return summarize_backtest(self.backtest(X, y, start=start))
        return wide_forecasting.evaluate_wide_table(self, X, y, start)

    def describe(self) -> dict[str, Any]:
        summary = super().describe()
        series = long_forecasting.describe_series(self) if self.time else {"series": self.series_names_}
        return summary | series | {"training": self.regressor_.describe()["training"]}
