"""halomem's figures in the logs of a Lightning `Trainer`. See docs/recipes.md."""

import sys
from typing import Any

from halomem import _figures

# Lightning has two names, and a trainer of one refuses the callbacks of the other.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["StatsCallback"]


class StatsCallback(Callback):  # type: ignore[misc]
    """Logs halomem's figures as often as the trainer's `log_every_n_steps` says."""

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        module.log_dict(_figures.scalars(), on_step=True, on_epoch=False)
