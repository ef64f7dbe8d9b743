"""A process group's name and ranks, and the translation of its errors to torch's global ranks."""

import dataclasses
import re
from collections.abc import Sequence

from xfer._errors import ArgumentError, Error

_RANKS = re.compile(
    # Skip quoted text and the reason for a rejected call, which may be the user's own text.
    r"(?<!\w)'[^']*'(?!\w)|refused call #\d+: (?!.*\brank \d+ sends itself).*"
    r"|(?<![^ (])(?P<ranks>(?:rank|root) \d+|ranks \d+(?:, \d+)*(?: and \d+\b(?! more))?)"
    r"(?![\w/-]|\.\w)",
    re.DOTALL,
)


@dataclasses.dataclass
class GroupIdentity:
    """torch's name for a group, and the global rank of each rank in its communicator."""

    name: str
    description: str
    job_ranks: Sequence[int]  # Global ranks, indexed by rank within the group.
    is_configured: bool = True  # False from `enable_reconfigure=True` to the first reconfigure.

    def translate(self, error: Error) -> Error:
        """Returns a copy of `error` that names the group and uses global ranks."""
        if not self.is_configured:
            return ArgumentError(f"process group {self.name} has no members until it is configured")
        text = str(error)
        # An argument error keeps the caller's own numbers, except for the "sends itself" error.
        if not isinstance(error, ArgumentError) or " sends itself " in text:
            text = _RANKS.sub(self._renumbered, text)
        known_as = "" if self.description in ("", "undefined") else f" ({self.description})"
        ranks = sorted(map(self._job_rank, error.ranks))
        translated = type(error)(
            f"process group {self.name}{known_as}: {text}", error.status, ranks
        )
        return translated.with_traceback(error.__traceback__)

    def _job_rank(self, rank: int) -> int:
        return self.job_ranks[rank] if 0 <= rank < len(self.job_ranks) else rank

    def _renumbered(self, found: re.Match[str]) -> str:
        if found["ranks"] is None:
            return found[0]
        return re.sub(r"\d+", lambda number: str(self._job_rank(int(number[0]))), found[0])
