"""Hooks on every `torch.optim` optimizer, which name its state and end the job's steps."""

from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

import torch
from halomem._torch import labels, rules
from halomem._torch.eager import never_compiled

_handles: list[RemovableHandle] = []


class _Steps:
    """Optimizers that step one after the other, with no forward between them, make one step."""

    def __init__(self, end: Callable[[], None]) -> None:
        self.end = end
        self.node_number = -1
        # The ids of the optimizers that have stepped in this step, and of all but the last one of
        # the step before. Those in `followed` don't end the step, since another is still to come.
        self.stepped: list[int] = []
        self.followed: list[int] = []

    @never_compiled
    def after(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if labels.are_wanted():
            labels.after_step(optimizer)
        # An optimizer that steps each parameter during backward does not end the step.
        if torch._C._current_graph_task_id() != -1:
            return
        number = torch._C._autograd._get_sequence_nr()
        if number != self.node_number or id(optimizer) in self.stepped:
            self.node_number, self.followed, self.stepped = number, self.stepped[:-1], []
        self.stepped.append(id(optimizer))
        if id(optimizer) not in self.followed:
            rules.warn_of_unused()
            self.end()


def follow(end_step: Callable[[], None]) -> None:
    _handles.append(register_optimizer_step_pre_hook(_before))
    _handles.append(register_optimizer_step_post_hook(_Steps(end_step).after))


def stop_following() -> None:
    while _handles:
        _handles.pop().remove()


@never_compiled
def _before(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and labels.are_wanted():
        labels.before_step(optimizer)
