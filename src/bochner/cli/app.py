"""What the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from cyclopts import App, Parameter

from bochner.engine.options import ClusterOptions

app = App(
    name="bochner",
    help="Train kernel machines and hybrid networks on data larger than memory.",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    help_format="plaintext",
)
FLATTENED = Parameter(name="*")
Flag = Annotated[bool, Parameter(negative=())]


@dataclass(frozen=True, kw_only=True)
class CommonOptions(ClusterOptions):
    json: Flag = False
    """Print the result as one JSON object."""

    @contextmanager
    def connect_with_progress(self) -> Iterator[None]:
        from bochner.engine.connect import connect
        from bochner.engine.progress_bars import show_progress_bars

        with connect(self), show_progress_bars():
            yield


DEFAULT_COMMON_OPTIONS = CommonOptions()
