"""What TRL calls in every process.

As with TRL's own server mode, the main process generates for all. It is the one that knows when the
server has the new weights, and the only one that has to reach the gateway.
"""

from collections.abc import Sequence
from typing import Any, Self

from accelerate.utils import broadcast_object_list, gather_object
from trl import GRPOTrainer

from rollfit.core.errors import RollfitError
from rollfit.training.plugin import PluginOptions
from rollfit.training.plugin.findings import announce, refuse
from rollfit.training.trl.configuration import findings_of
from rollfit.training.trl.driver import Driver, Task
from rollfit.training.trl.every_row import EveryRowTrainer
from rollfit.training.trl.tasks import check_no_images, current_tasks


class RolloutFunc:
    """A `rollout_func` that plays each task with `play(base_url, task)`, through a gateway.

    It takes the options that all plug-ins share. A gateway that it starts runs until `close`, or
    until the process ends.
    """

    def __init__(self, **options: Any) -> None:
        self._options = PluginOptions.load(options)
        self._driver: Driver | None = None

    def __call__(self, prompts: Sequence[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        refuse("TRL", findings_of(trainer, self._options))
        tasks = gather_object(current_tasks(trainer))
        if not isinstance(trainer, EveryRowTrainer):
            check_no_images(tasks)
        output = None
        if trainer.accelerator.is_main_process:
            try:
                output = self._generate(tasks, trainer)
            except Exception as error:
                broadcast_object_list([_for_the_others(error)])  # or they would wait for rows
                raise
        (output,) = broadcast_object_list([output])
        if isinstance(output, RollfitError):
            raise output
        return _share(output, trainer.accelerator.process_index, len(prompts))

    def close(self) -> None:
        if self._driver is not None:
            self._driver.close()
            self._driver = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, tasks: Sequence[Task], trainer: GRPOTrainer) -> dict[str, Any]:
        if self._driver is None or self._driver.trainer is not trainer:
            self.close()
            announce("TRL", findings_of(trainer, self._options))
            self._driver = Driver(trainer, self._options)
        return self._driver.generate(tasks)


def _for_the_others(error: Exception) -> RollfitError:
    """Only rollfit's own errors are sure to survive pickling."""
    if isinstance(error, RollfitError):
        return error
    return RollfitError(f"The main process failed with {type(error).__name__}. See its traceback.")


def _share(output: dict[str, Any], process: int, size: int) -> dict[str, Any]:
    own = slice(process * size, (process + 1) * size)
    return output | {name: each[own] for name, each in output.items() if isinstance(each, list)}
