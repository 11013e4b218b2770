"""The Gradio app, and `speed_panel` for an app of your own. Gradio is imported at first use."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .panel import speed_panel

__all__ = ["speed_panel"]


def __getattr__(name: str) -> Any:
    if name == "speed_panel":
        from .panel import speed_panel

        return speed_panel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
