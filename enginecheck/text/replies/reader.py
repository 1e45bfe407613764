"""One reply, token by token: which tokens may come next, and what each adds to its reasoning, text and calls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.text.messages import Tools
from enginecheck.text.replies.contract import read_contract
from enginecheck.text.replies.cursor import ReplyCursor
from enginecheck.text.replies.detection import find_layout
from enginecheck.text.replies.layout import Transcript, marker
from enginecheck.text.replies.parts import Delta
from enginecheck.text.replies.tagged import TaggedLayout

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from enginecheck.text.replies.constraint import GrammarConstraint


class ReplyReader:
    """Reads the reply to `prompt_ids`. Only that to a `chat` has reasoning and calls. Bad arguments raise ValueError.

    What it reads does not depend on how the text is cut into tokens.
    """

    def __init__(
        self,
        codec: Codec,
        prompt_ids: Sequence[int],
        vocabulary: int,
        *,
        chat: bool = True,
        tools: Tools | None = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        schema: Any = None,
    ) -> None:
        contract = read_contract(tools, tool_choice, parallel_tool_calls, schema)
        if contract.functions and not chat:
            raise TextError("tools need a prompt that goes through a chat template")
        layout = find_layout(codec, prompt_ids, bool(contract.functions)) if chat else None
        self._constraint: GrammarConstraint | None = None
        if contract.constrains:
            layout = layout or TaggedLayout()
            self._constraint = _constraint(codec, vocabulary, layout.grammar(contract))
        self._lexicon, self._decoder = codec.lexicon, codec.decoder(prompt_ids)
        self._cursor, self._out = ReplyCursor(), Transcript()
        self._reading = layout.read(self._cursor, contract, self._out) if layout else None

    def allowed(self) -> "NDArray[np.bool_] | None":
        """[vocabulary]: the tokens that may come next, or None for all. Stop tokens may only end a whole reply."""
        return self._constraint.allowed() if self._constraint else None

    def add(self, token: int) -> Delta:
        """What a token that is no stop token settles. Text that may begin a marker or a call is held back."""
        if self._constraint:
            self._constraint.accept(token)
        text = self._decoder.add(token)
        return self._read(text + marker(self._lexicon, token)) if self._reading else Delta(text)

    def finish(self) -> Delta:
        """What was held back."""
        text, self._cursor.ended = self._decoder.finish(), True
        return self._read(text) if self._reading else Delta(text)

    def _read(self, text: str) -> Delta:
        self._cursor.text += text
        next(self._reading or iter(()), None)
        return self._out.take()


def _constraint(codec: Codec, vocabulary: int, grammar: str) -> "GrammarConstraint":
    try:
        from enginecheck.text.replies.constraint import GrammarConstraint
    except ModuleNotFoundError as error:
        what = "a schema, a strict tool and a choice of tools need llguidance"
        raise TextError(f"{what}: pip install 'enginecheck[serve]'") from error
    return GrammarConstraint(codec, vocabulary, grammar)
