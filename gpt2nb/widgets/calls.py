"""Writing the call that trains with a plan's settings, in the user's own variables."""

import os
from collections.abc import Mapping

from ..memory.forecast.plans import Plan

_ONLY_OF_TRAIN = ("collate", "optimizer", "schedule", "metrics", "best")


def training_call(
    plan: Plan, model: object, dataset: object, loss: object, given: Mapping[str, object], names: Mapping[int, str]
) -> str:
    """Return a call of `finetune` or `train`, after a comment that names whatever the user must define first.

    `given` has the planner's keyword arguments, and `names` the user's variable for each object, by its id.
    """
    undefined = []

    def typed(value: object, stand_in: str) -> str:
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        if value is None or isinstance(value, str | int | float):
            return repr(value)
        if id(value) not in names:
            undefined.append(stand_in)
        return names.get(id(value), stand_in)

    settings = plan.settings | {name: value for name, value in given.items() if name == "validation"}
    if plan.job.module is not None:
        arguments = [typed(model, "module"), typed(dataset, "dataset"), typed(loss, "loss")]
        settings = {name: given[name] for name in _ONLY_OF_TRAIN if given.get(name) is not None} | settings
    else:
        arguments = [typed(model, "model"), "data"]
        undefined.append("data")
    arguments += [f"{name}={typed(value, name)}" for name, value in settings.items()]
    comment = f"# with your own {', '.join(undefined)}\n" if undefined else ""
    return f"{comment}run = gpt2nb.{plan.job.call}({', '.join(arguments)})"
