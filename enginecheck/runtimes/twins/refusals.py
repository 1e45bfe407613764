"""Why a source has no twin."""

from enginecheck.refusals import Program, Refusal

QUANTISATION = "twin.quantisation"


class NoTwin(Exception):
    """No valid twin can be written. The cause of `refusal` is "unknown"."""

    def __init__(self, code: str, why: str, key: str | None = None) -> None:
        super().__init__(why)
        self.refusal: Refusal = Program(why, code=code, key=key)
