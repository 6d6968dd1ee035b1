"""transformers' Trainer, with native checkpoints that are saved in the background. This imports transformers."""

from typing import Any

import transformers

from optstate.transformers._bucket import InBucket

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Gives optstate's checkpoints to a subclass of the stock Trainer: `class Mine(TrainerMixin, SFTTrainer): ...`"""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Our methods go right before the stock ones. Before a subclass's own, they would skip what that saves.
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, InBucket):
            cls.__bases__ = (*(base for base in cls.__bases__ if base is not transformers.Trainer), InBucket)


class Trainer(TrainerMixin, InBucket):
    """Takes the arguments of transformers.Trainer. It resumes from its own and stock folders, on any rank count."""
