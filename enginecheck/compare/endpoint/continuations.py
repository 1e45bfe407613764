"""Has the server continue the prompts, in whatever way it gives logprobs, and follows each reply on the engine."""

import math
from collections.abc import Sequence
from typing import Any

from enginecheck.compare.endpoint import prompts
from enginecheck.compare.endpoint.forcing import Forced, Forcer
from enginecheck.compare.endpoint.prompts import Prompt
from enginecheck.compare.endpoint.replies import Reply, Scored, complete
from enginecheck.compare.endpoint.server import Declined, Server
from enginecheck.engine.engine import Engine
from enginecheck.loader import Progress

REPLY_TOKENS = 48
TEXTS, CHATS, LONG = "texts", "chats", "the long prompt"
_TOPS = (20, 5, 1)  # the most that OpenAI's chat route lists, the most that its other route does, and the least


class Continuations:
    """`forced` has the replies that could be followed, and `obstacles` says why others could not."""

    def __init__(self, server: Server, engine: Engine, raw: bool) -> None:
        self._server, self._engine, self._forcer = server, engine, Forcer(engine)
        self.forced: list[Forced] = []
        self.obstacles: dict[str, str] = {}  # by the kind of prompt
        self._sampling: dict[str, Any] = {}
        text = prompts.CONTINUED_TEXTS[0]
        self._raw_top = self._most_listed(text, TEXTS) if raw else 0
        self._chat_top = self._most_listed(prompts.conversation(text), CHATS)

    @property
    def after_sampling(self) -> bool:
        """Whether the server's logprobs are those that its sampler left, and not the model's own."""
        return bool(self._sampling)

    def run(self, text: str | None, lengths: Sequence[int], progress: Progress | None) -> None:
        """The short prompts, the user's `text`, and a long prompt at the first of `lengths` that the server takes."""
        codec = self._engine.tokenizer
        asked = [(TEXTS, self.as_prompt(each)) for each in (*prompts.CONTINUED_TEXTS, *([text] if text else []))]
        if codec.chat_template:
            asked += [(CHATS, each) for each in prompts.CONTINUED_CONVERSATIONS]
        for done, (kind, prompt) in enumerate(asked):
            if progress:
                progress("Comparing replies", done, len(asked) + 1)
            self._continue(kind, prompt)
        wrapping = 0 if self._raw_top else max(map(len, prompts.encodings(codec, prompts.conversation("a"))), default=0)
        for length in lengths if self.forced else ():
            if self._continue(LONG, self.as_prompt(prompts.long_text(codec, length - wrapping))):
                break
        if progress:
            progress("Comparing replies", 1, 1)

    def as_prompt(self, text: str) -> Prompt:
        """A text for the route that gives logprobs."""
        return text if self._raw_top or not self._chat_top else prompts.conversation(text)

    def ask(self, prompt: Prompt, max_tokens: int, **fields: Any) -> Reply:
        """A reply with as many logprobs as the route gives."""
        top = self._raw_top if isinstance(prompt, str) else self._chat_top
        return complete(self._server, prompt, max_tokens, top, **self._sampling, **fields)

    def _most_listed(self, prompt: Prompt, kind: str) -> int:
        """How many logprobs a position to ask this route for; 0 if it gives none."""
        for top in _TOPS:
            try:
                reply = complete(self._server, prompt, 8, top)
            except Declined as declined:
                self.obstacles[kind] = str(declined)
                continue
            self.obstacles.pop(kind, None)
            if reply.tokens and all(_mass(each.best or [each.chosen]) > 1 - 1e-5 for each in reply.tokens):
                self._sampling = {"temperature": 1}  # at 0, such a server gives its best token a probability of 1
            return top if reply.tokens or reply.finish_reason == "stop" else 0
        return 0

    def _continue(self, kind: str, prompt: Prompt) -> bool:
        candidates = prompts.encodings(self._engine.tokenizer, prompt)
        if not candidates or (room := self._engine.context - len(candidates[0]) - 1) < 1:
            return False
        try:
            if not (self._raw_top if isinstance(prompt, str) else self._chat_top):
                self.obstacles.setdefault(kind, "the server gives no logprobs")
                return False
            reply = self.ask(prompt, min(room, REPLY_TOKENS))
        except Declined as declined:
            self.obstacles.setdefault(kind, str(declined))
            return False
        if not (ids := prompts.matching(candidates, reply.prompt_tokens)):
            obstacle = f"the server read {reply.prompt_tokens:,} tokens of a prompt that has {len(candidates[0]):,}"
        elif reply.has_gaps or (not reply.tokens and reply.text):
            obstacle = (
                "the server leaves tokens out of its logprobs" if reply.tokens else "the server gives no logprobs"
            )
        else:
            self.forced.append(self._forcer.follow(kind, ids, reply))
            return True
        self.obstacles.setdefault(kind, obstacle)
        return False


def _mass(tokens: Sequence[Scored]) -> float:
    return sum(math.exp(each.logprob) for each in tokens)
