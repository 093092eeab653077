"""What a request has been through, and whether it may be what kills the engine."""

from dataclasses import dataclass

_INNOCENT_DEATHS = 1  # it may be present at so many without suspicion
_TRIAL_TOKENS = 32  # for each death beyond those, so that one that kills only now and then is caught too
_MOST_STRIKES = 3


@dataclass(slots=True)
class Record:
    """A suspect runs alone until its reply has reached `cleared_at` tokens."""

    deaths: int = 0
    strikes: int = 0  # deaths while it ran alone, since it was last cleared
    cleared_at: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.cleared_at > 0

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= _MOST_STRIKES

    def witness(self, reply_length: int, alone: bool) -> None:
        """The engine died while it had this request."""
        self.deaths += 1
        self.strikes += alone
        if self.deaths > _INNOCENT_DEATHS:
            self.cleared_at = reply_length + _TRIAL_TOKENS * (self.deaths - _INNOCENT_DEATHS)

    def clear(self) -> None:
        self.strikes = self.cleared_at = 0
