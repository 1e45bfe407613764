import numpy as np
import pytest

from enginecheck.engine.decoder.generate import stream
from enginecheck.engine.decoder.sampling import Sampler
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from fixtures.text import cases


@pytest.fixture
def codec(gguf_file):
    return Codec(gguf_file(cases.gguf_metadata("llama", add_bos_token=True)))


def run(codec, script, prompt="a", **options):
    """The pieces that come from a model that says `script`, and what it was fed."""
    fed = []

    def feed(ids):
        fed.append(list(ids))
        return (np.arange(5000) == script[len(fed) - 1]).astype(np.float32)

    options = {"max_tokens": None, "room": 1000} | options
    return list(stream(codec, feed, codec.prompt_ids(prompt), Sampler(), **options)), fed


def said(codec, text):
    return codec.encode(text + "</s>", add_special=False)


def test_characters_stay_whole_and_the_stop_token_is_neither_shown_nor_fed(codec):
    script = said(codec, "🦙 界 world")
    pieces, fed = run(codec, script)
    assert "".join(pieces) == " 🦙 界 world"
    assert all(pieces) and len(pieces) < len(script) - 4
    assert fed == [codec.encode("a"), *([token] for token in script[:-1])]


def test_the_first_space_goes_only_at_the_start_of_a_text(codec):
    assert "".join(run(codec, said(codec, "Hello world"), prompt="")[0]) == "Hello world"


def test_padding_rows_and_control_tokens_give_no_text(codec):
    assert "".join(run(codec, [4999, 3, *said(codec, "a<tool>")])[0]) == " a<tool>"


def test_an_end_inside_a_character_is_marked(codec):
    assert "".join(run(codec, said(codec, "🦙"), max_tokens=3)[0]) == " \ufffd"


@pytest.mark.parametrize(
    ("options", "count"), [({"max_tokens": 0}, 0), ({"max_tokens": 3}, 3), ({"room": 5}, 5), ({"room": 1}, 1)]
)
def test_limits(codec, options, count):
    pieces, fed = run(codec, [codec.encode("x")[-1]] * 9, prompt="", **options)
    assert "".join(pieces).count("x") == len(fed) == count


@pytest.mark.parametrize(
    ("stop", "text"),
    [(["c🦙d"], " aab "), (["d", "ab c🦙"], " a"), ("ab", " a"), (["de!", "aac"], " aab c🦙de"), ([" "], "")],
)
def test_stop_strings(codec, stop, text):
    assert "".join(run(codec, said(codec, "aab c🦙de"), stop=stop)[0]) == text


def test_nothing_is_fed_after_a_stop_string(codec):
    assert len(run(codec, said(codec, "🦙 and more"), stop=["🦙"])[1]) == len(said(codec, "🦙")) - 1


@pytest.mark.parametrize(
    ("ids", "options", "error", "words"),
    [
        ([], {}, TextError, "empty"),
        ([1] * 9, {}, TextError, "9 tokens, and the context has room for 8"),
        ([1], {"max_tokens": -1}, ValueError, "max_tokens"),
        ([1], {"stop": [""]}, ValueError, "stop"),
    ],
)
def test_bad_arguments_raise_at_the_call(codec, ids, options, error, words):
    with pytest.raises(error, match=words):
        stream(codec, None, ids, Sampler(), **{"max_tokens": 1, "room": 8} | options)
