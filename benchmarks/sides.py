"""The two engines behind one interface. Each imports its library when it is made, and loads a model in `load`."""

import ctypes
from collections.abc import Sequence
from functools import partial
from importlib import import_module

import numpy as np

OURS, FAST = "enginecheck", "enginecheck, fast"
PEERS = ("llama.cpp", "llama.cpp, flash attention")


class Enginecheck:
    def __init__(self, precision: str = "exact") -> None:
        self._load = partial(import_module("enginecheck").load, precision=precision)
        for module in ("engine.engine", "loader.weights", "families.known.llama"):  # `load` imports these on first use
            import_module(f"enginecheck.{module}")

    def load(self, path: str, threads: int, context: int, sessions: int = 1) -> None:
        self.engine = self._load(path, "native", threads, context=context)
        self._sessions = [self.engine.session() for _ in range(sessions)]

    def feed(self, ids: Sequence[int], sessions: Sequence[int] = (0,)) -> np.ndarray:
        """Append the ids to each of the sessions, and give each one's last logits."""
        return self.engine.feed_many([(self._sessions[each], ids) for each in sessions])

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        return self.engine.logits(ids)

    def next_text(self, text: str) -> str:
        codec = self.engine.tokenizer
        return codec.decode([int(self.feed(codec.encode(text)).argmax())])


class LlamaCpp:
    """Through llama.cpp's own C functions, so that the Python class around them costs it nothing."""

    BATCH = 512

    def __init__(self, flash: bool) -> None:
        self._api, self._flash = import_module("llama_cpp"), flash

    def load(self, path: str, threads: int, context: int, sessions: int = 1) -> None:
        api = self._api
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = context * sessions, sessions
        settings.n_batch = settings.n_ubatch = self.BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = getattr(api, f"LLAMA_FLASH_ATTN_TYPE_{'ENABLED' if self._flash else 'DISABLED'}")
        self._context = api.llama_init_from_model(model, settings)
        self._codec = api.llama_model_get_vocab(model)
        self._vocabulary = api.llama_vocab_n_tokens(self._codec)
        self._batch, self._lengths = api.llama_batch_init(self.BATCH, 0, 1), [0] * sessions

    def feed(self, ids: Sequence[int], sessions: Sequence[int] = (0,)) -> np.ndarray:
        last = len(ids) - 1
        return self._decode([(each, token, at == last) for each in sessions for at, token in enumerate(ids)])

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        return self._decode([(0, token, True) for token in ids])

    def next_text(self, text: str) -> str:
        data, ids, piece = text.encode(), (ctypes.c_int32 * 256)(), ctypes.create_string_buffer(256)
        count = self._api.llama_tokenize(self._codec, data, len(data), ids, len(ids), True, True)
        self._api.llama_token_to_piece(self._codec, int(self.feed(ids[:count]).argmax()), piece, len(piece), 0, True)
        return piece.value.decode(errors="replace")

    def _decode(self, rows: list[tuple[int, int, bool]]) -> np.ndarray:
        batch, results = self._batch, []
        for start in range(0, len(rows), self.BATCH):
            part = rows[start : start + self.BATCH]
            batch.n_tokens = len(part)
            for at, (session, token, wanted) in enumerate(part):
                batch.token[at], batch.pos[at], batch.logits[at] = token, self._lengths[session], wanted
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, session
                self._lengths[session] += 1
            if self._api.llama_decode(self._context, batch):
                raise RuntimeError("llama_decode failed")
            if count := sum(wanted for *_, wanted in part):
                address = ctypes.addressof(self._api.llama_get_logits(self._context).contents)
                logits = (ctypes.c_float * (count * self._vocabulary)).from_address(address)
                results.append(np.frombuffer(logits, np.float32).reshape(count, -1).copy())
        return np.concatenate(results)


def make(side: str) -> Enginecheck | LlamaCpp:
    return LlamaCpp(flash=side == PEERS[1]) if side in PEERS else Enginecheck("fast" if side == FAST else "exact")
