"""The configuration's rules, which keep tensors in one tier by module name and kind."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from halomem import _native
from halomem._native import HalomemError
from torch import Tensor


@dataclass
class _Rule:
    module: str
    kind: str | None
    keep_fast: bool
    origin: str
    used: bool = False

    def matches(self, name: str, kind: str) -> bool:
        patterns = (self.module, self.module + ".*")
        return self.kind in (None, kind) and any(fnmatchcase(name, p) for p in patterns)


_rules: list[_Rule] = []


def load(rules: list[dict[str, Any]]) -> None:
    _rules[:] = [_Rule(**rule) for rule in rules]


def exist() -> bool:
    return bool(_rules)


def tier_for(name: str, kind: str) -> bool | None:
    """The tier that the first matching rule sets: True for fast, False for host, None for none."""
    matching = [rule for rule in _rules if rule.matches(name, kind)]
    for rule in matching:
        rule.used = True
    return matching[0].keep_fast if matching else None


def check_budget(
    parameters: Iterable[tuple[str, Tensor]], *, state: Iterable[tuple[str, Tensor]] = ()
) -> None:
    """Refuse rules that keep more of these in fast memory than there is."""
    if not any(rule.keep_fast for rule in _rules):
        return
    kept = sum(tensor.nbytes for name, tensor in state if _keeps_fast(name, "state"))
    for name, parameter in parameters:
        copies = _keeps_fast(name, "parameter") + (
            parameter.requires_grad and _keeps_fast(name, "gradient")
        )
        kept += copies * parameter.nbytes
    budget = sum(_native.stats(device)["fast"]["capacity"] for device in _native.open_devices())
    if kept > budget:
        origins = ", ".join(rule.origin for rule in _rules if rule.keep_fast)
        raise HalomemError(
            f"the rules at {origins} keep {_native.format_size(kept)} in fast memory, but the "
            f"budget is {_native.format_size(budget)}; narrow them, or raise the budget"
        )


def _keeps_fast(name: str, kind: str) -> bool:
    return next((rule.keep_fast for rule in _rules if rule.matches(name, kind)), False)


def warn_of_unused() -> None:
    for rule in _rules:
        if not rule.used:
            rule.used = True
            what = f"{rule.kind or 'tensor'} of a module named {rule.module!r}"
            warnings.warn(f"halomem: {rule.origin}: the rule matches no {what}", stacklevel=1)
