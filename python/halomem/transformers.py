"""halomem's figures in the logs of a Hugging Face `Trainer`. See docs/recipes.md."""

from typing import Any

from transformers import Trainer, TrainerCallback

from halomem import _figures

__all__ = ["log_stats"]


def log_stats(trainer: Trainer) -> None:
    """Add halomem's figures to each training loss that `trainer` logs."""
    trainer.remove_callback(_StatsCallback)
    # The loggers are callbacks too, and `add_callback` would put this one after them.
    trainer.callback_handler.callbacks.insert(0, _StatsCallback())


class _StatsCallback(TrainerCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            figures = _figures.scalars()
            logs.update(figures)
            # `Trainer` has already copied `logs` into its history, so update that copy too.
            state.log_history[-1].update(figures)
