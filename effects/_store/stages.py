"""What `Store.jit` gives: a step, and its ahead-of-time stages."""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")


R_co = TypeVar("R_co", covariant=True)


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


class StoreStep(Protocol[P, R_co]):
    """A step as a type checker sees it."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def lower(self, *args: Any, **kwargs: Any) -> StepStage: ...
