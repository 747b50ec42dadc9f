from ..base import Refusal


def refusals(problem, stage):
    return [Refusal("not written yet")]
