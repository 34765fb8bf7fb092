"""Values as people read them, in the terminal and in reports."""

from typing import Any

MAX_DISPLAYED_ITEMS = 12


def format_value(value: Any, nested: bool = False) -> str:
    if isinstance(value, list):
        items = ", ".join(format_value(item, nested=True) for item in value[:MAX_DISPLAYED_ITEMS]) + ", ..." * (
            len(value) > MAX_DISPLAYED_ITEMS
        )
        return f"[{items}]" if nested else items
    if isinstance(value, dict):
        return ", ".join(
            f"{name}={format_value(item, nested=True)}" for name, item in value.items() if item not in (None, {})
        )
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)


def without_tables(metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics that fit on one line."""
    return {name: value for name, value in metrics.items() if name not in ("per_class", "confusion_matrix", "notes")}
