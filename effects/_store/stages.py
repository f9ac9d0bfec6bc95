"""The ahead-of-time stages of a Store's step."""

from collections.abc import Callable
from typing import Any


class StepStage:
    """A step's `jax.stages.Lowered` or `Compiled`. The compiled one is called as the step is, and updates the store."""

    def __init__(self, stage: Any, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self._stage, self._run = stage, run

    def compile(self, *args: Any, **options: Any) -> "StepStage":
        return StepStage(self._stage.compile(*args, **options), self._run)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._stage, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)
