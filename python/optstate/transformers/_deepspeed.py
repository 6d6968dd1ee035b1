"""DeepSpeed loads only what a run of its own size and stage has saved, so anything else is converted first."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optstate import _native
from optstate._checkpoint import open_state
from optstate._errors import CheckpointWarning, UnsupportedError
from optstate.torch._core.ranks import Ranks
from optstate.transformers._folders import scratch_in, state_of


def _fits(checkpoint: Path, dp: int, stage: int) -> bool:
    if not (checkpoint / "latest").exists():
        return (checkpoint / "latest_universal").exists()
    try:
        with contextlib.closing(open_state(state_of(checkpoint))) as saved:
            layout = saved.facts()["layout"]
    except UnsupportedError:
        return True  # DeepSpeed reads more than optstate does, and checks the size itself
    return layout["zero_stage"] == stage and (layout["dp"] == dp or stage == 0)


@contextlib.contextmanager
def fitted(trainer: Any, checkpoint: Path) -> Iterator[Path]:
    """The checkpoint, or a converted copy that lasts as long as the block. Every rank must be done with it by then."""
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    stage = config.get("zero_optimization", {}).get("stage", 0)
    dp = trainer.args.world_size // trainer.get_tp_size()
    # The global batch is settled already, so the conversion need not scale it.
    batch = {"trainer/framework/trainer_state/train_batch_size": trainer.args.train_batch_size}

    def convert() -> tuple[Path, list[str]]:
        if _fits(checkpoint, dp, stage):
            return checkpoint, []
        scratch = stack.enter_context(scratch_in(trainer.args.output_dir))
        file, result = scratch / "ds_config.json", scratch / checkpoint.name
        file.write_text(json.dumps({**config, "steps_per_print": 1}))  # Accelerate's is infinite, which JSON lacks
        with contextlib.closing(open_state(state_of(checkpoint), set=batch)) as saved:
            _native.convert(saved, os.fsencode(result), "deepspeed", dp=dp, config=os.fsencode(file))
            return result, saved.facts()["warnings"]

    with contextlib.ExitStack() as stack:
        folder, notes = Ranks().on_first(convert)
        for text in notes:
            warnings.warn(text, CheckpointWarning, stacklevel=1)
        yield folder
