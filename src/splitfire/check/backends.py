"""Checks every backend against the reference, at the model's widths and at long contexts."""

from collections.abc import Iterator
from functools import partial

from splitfire.check.cases import Case, compile_first, list_cases
from splitfire.check.child import Check, CheckFailedError, Findings
from splitfire.check.subject import Subject
from splitfire.kernels.verify import DisagreementError, compare, small_workloads


def checks(subject: Subject) -> Iterator[Check]:
    cases = list_cases(subject)
    yield from compile_first(subject, cases)
    for case in cases:
        yield Check(case.name, partial(_compare_case, subject, case))


def _compare_case(subject: Subject, case: Case, findings: Findings) -> None:
    case.select()
    workloads = {f"the rows {workload.rows}": workload for workload in small_workloads(case.spec)} | case.workloads
    errors = []
    for description, workload in workloads.items():
        try:
            errors.append(compare(case.spec, case.kernels, workload, subject.device))
        except DisagreementError as error:
            raise CheckFailedError(f"for {description}, {error}") from None
    findings.figures["relative_error"] = max(errors)
