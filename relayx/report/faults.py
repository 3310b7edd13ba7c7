"""Say where a wrong result starts, and save a reproducer. `Verify` and `check` share this."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from relayx import files
from relayx.backends.contract import Backend
from relayx.errors import Error
from relayx.passes.rewrites import rewrites
from relayx.report import kernels, layers, reference, reproducer
from relayx.report.differences import Difference, Tolerance
from relayx.report.layers import Case

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Fault:
    #: Sentences that say where it is.
    findings: Sequence[str]
    #: None if the fault is not between two modules.
    case: Case | None

    def message(self, headline: str, found: Difference, path: Path | None, tolerance: Tolerance) -> str:
        """Saves a reproducer, if there is a path."""
        text = ". ".join([f"{headline}: {found.detail}; {found.needed()}", *self.findings])
        if path is not None and self.case is None:
            return f"{text}. No reproducer was saved: the model itself is the one"
        return (
            text
            if path is None or self.case is None
            else f"{text}. {reproducer.save(path, self.case, text, tolerance)}"
        )


def checked_options(tolerance: Any, units: Any, path: Path | None) -> Tolerance:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < float("inf")):
        raise Error(f"the tolerance must be a number that is not negative, such as 1e-4, not {tolerance!r}")
    if not isinstance(units, Integral) or int(units) < 0:
        raise Error(f"the units must be an integer that is not negative, not {units!r}")
    if path is not None:
        files.check_writable(path)
    return Tolerance(None if tolerance is None else float(tolerance), int(units))


def in_pass(whole: Case, tolerance: Tolerance) -> Fault:
    """`whole` has the prepared modules from before and after."""
    findings, case = ["The first layer that differs could not be found"], whole
    with suppress(Error):
        traces = (
            reference.trace_ops(whole.before, whole.before_inputs),
            reference.trace_ops(whole.after, whole.after_inputs),
        )
        parting = layers.Parting(*traces, tolerance)
        if node := parting.node:
            findings = [f"The first layer that differs is {layers.describe(node)}"]
            fresh = rewrites(whole.after)[len(rewrites(whole.before)) :]
            if rules := dict.fromkeys(entry.rule for entry in fresh if entry.fired and node.source in entry.layers):
                findings.append(f"It was rewritten by the rule{'s' * (len(rules) > 1)} {', '.join(rules)}")
        case = parting.small_case() or whole
    return Fault(findings, case)


def in_generated_code(whole: Case, backends: Sequence[Backend], build: kernels.Build, tolerance: Tolerance) -> Fault:
    """`whole` has an extracted module, and the outputs that it gave once it was dispatched."""
    mod, whole = whole.before, replace(whole, before=reference.prepared(whole.before))
    try:
        culprit = kernels.find(mod, whole.before_inputs, backends, build, tolerance)
    except Error as error:
        return Fault([f"The generated code is at fault, but its regions cannot be run alone ({error})"], whole)
    if culprit is None:
        return Fault(
            ["No region differs that much when it is compiled alone, so small errors may have added up"], whole
        )
    return Fault([str(culprit), f"There, {culprit.difference.detail}"], culprit.case)
