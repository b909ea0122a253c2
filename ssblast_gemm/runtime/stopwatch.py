"""Times the phases of a call."""

import time


class Stopwatch:
    """Keeps the wall time by phase. A phase is charged for the GPU's work that it waits for."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._phase, self._start = "", 0.0

    def begin(self, phase: str) -> None:
        """Ends the phase that is running, and begins another."""
        now = time.perf_counter()
        if self._phase:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0.0) + now - self._start
        self._phase, self._start = phase, now

    def stop(self) -> dict[str, float]:
        """Ends the last phase, and returns the seconds of each."""
        self.begin("")
        return dict(self._seconds)


class _Untimed(Stopwatch):
    def begin(self, phase: str) -> None:
        pass


#: The stopwatch of a call that wants no report.
UNTIMED: Stopwatch = _Untimed()
