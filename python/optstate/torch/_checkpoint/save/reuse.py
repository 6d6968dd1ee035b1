"""Which earlier steps a manager's save may take unchanged shards from."""

import dataclasses
import os

from optstate import _native
from optstate._paths import Location


@dataclasses.dataclass
class Reuse:
    """Rank 0 chooses, and the agreement tells the others."""

    folder: Location
    choice: tuple[str, str, bool] = ("", "", False)  # the names of optstate_reuse's steps, and its `is_own`

    @property
    def source(self) -> Location | None:
        return self.folder / self.choice[1] if self.choice[1] else None

    @property
    def options(self) -> "_native.ReuseOptions":
        newest, source = (os.fsencode(self.folder / name) if name else b"" for name in self.choice[:2])
        return newest, source, self.choice[2]
