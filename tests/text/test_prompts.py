import itertools
import tracemalloc
import types

import pytest

from enginecheck.text import budget, template
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.text.template import ChatTemplate
from fixtures.text import cases

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("source", [cases.CHATML, "{{ bos_token }}" + cases.CHATML])
@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_bos_comes_once(source, container, folder, gguf_file):
    if container == "gguf":
        codec = Codec(gguf_file(cases.gguf_metadata("gpt2", "llama3") | {"tokenizer.chat_template": source}))
    else:
        codec = Codec(folder({"tokenizer.json": cases.tokenizer_json(bos=True)}, chat_template=source, bos_token="<s>"))
    assert codec.decode(codec.prompt_ids("Hello")) == "<s><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert codec.prompt_ids(HELLO) == codec.prompt_ids("Hello", chat=True)
    for text in ("Hello", "<s>Hello"):
        assert codec.decode(codec.prompt_ids(text, chat=False)) == "<s>Hello"


def test_without_a_template_text_is_plain_and_messages_are_an_error(folder):
    codec = Codec(folder())
    assert codec.prompt_ids("Hello") == codec.encode("Hello")
    for prompt, chat in ((HELLO, None), ("Hello", True)):
        with pytest.raises(TextError, match="no chat template"):
            codec.prompt_ids(prompt, chat=chat)


def test_a_processors_template_is_the_last_resort(folder):
    files = {"chat_template.json": {"chat_template": "processor"}}
    assert Codec(folder(files)).chat_template == "processor"
    assert Codec(folder(files, chat_template="tokenizer")).chat_template == "tokenizer"


def test_stop_ids_come_from_every_file(folder):
    config = {"eos_token_id": 20, "text_config": {"eos_token_id": [21, None, -1]}}
    files = {"config.json": config, "generation_config.json": {"eos_token_id": [22, 23]}}
    assert Codec(folder({"config.json": config}, eos_token="</s>")).stop_ids == {2, 20, 21}
    assert Codec(folder(files, eos_token="</s>")).stop_ids == {2, 22, 23}
    files["config.json"] = {"eos_token_id": [4, 20]}  # 4 is <|im_end|>, and 20 is text
    assert Codec(folder(files, eos_token="</s>")).stop_ids == {2, 4, 22, 23}


@pytest.mark.parametrize(
    "prompt",
    [
        [],
        None,
        b"Hello",
        HELLO[0],
        ["Hello"],
        [1, 2],
        [{"role": "user"}],
        [{"role": "user", "content": b"a"}],
        "\ud800",
    ],
)
def test_bad_prompts(prompt, folder):
    with pytest.raises(TextError, match=r"message|surrogate"):
        Codec(folder(chat_template=cases.CHATML)).prompt_ids(prompt)


def test_ids_that_are_no_tokens(folder):
    codec = Codec(folder())
    assert codec.decode([10**5, 10**12]) == ""
    with pytest.raises(TextError, match="-1"):
        codec.decode([-1])


def doubling(start, step):
    return (
        (f"{{% set n = namespace(x={start}) %}}{{% for _ in range(60) %}}{step}{{% endfor %}}{{{{ n.x }}}}")
        .replace("<", "{% set n.x = ")
        .replace(">", " %}")
    )


RUNAWAYS = [
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% set s = 'x' * 500000 %}{% set t %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endset %}",
    *(doubling("'ab'", f"<{step}>") for step in ("n.x + n.x", "n.x ~ n.x", "[n.x, n.x]", "(n.x, n.x)")),
    *(doubling("'ab'", f"<{step}>") for step in ("{1: n.x, 2: n.x}", "dict(a=n.x, b=n.x)", "n.x.join([n.x] * 3)")),
    doubling("3", "<n.x * n.x>"),
    *(
        "{{ " + expression.replace("BIG", "'x' * 20000") + " }}"
        for expression in (
            *("'x' * 300000000", "[0] * 50000000", "9 ** (9 ** 9)", "range(10 ** 9) | list", "lipsum(10 ** 6)"),
            *(
                "'x' | center(300000000)",
                "'x'.ljust(300000000)",
                "'x'['zfill'](300000000)",
                "[0] | tojson(indent=300000000)",
            ),
            *(
                "'%300000000d' % 1",
                "'%*d' % (300000000, 1)",
                "'{:300000000}'.format(1)",
                "'{:{}}'.format(1, 300000000)",
            ),
            *("'%300000000d' | format(1)", "(BIG).replace('x', BIG)", "(BIG) | replace('', BIG)", "(BIG).join(BIG)"),
            *(
                "(BIG) | replace(old='x', new=BIG)",
                "(BIG) | replace(new=BIG, old='x')",
                "(BIG) | map('upper') | join(BIG)",
            ),
            *(
                "range(20000) | reverse | join(BIG)",
                "['%300000000d'] | format(1)",
                "[0] | batch(50000000, 0) | list",
                "1 | round(300000000, 'ceil')",
            ),
            *(
                "(BIG) | map('center', 20000) | list",
                "('%(a(b))300000000d' % {'a(b)': 1})",
                "(BIG).translate({120: BIG})",
            ),
        )
    ),
    *(
        "{% set big = 'x' * 20000 %}{% set n = namespace(x=big) %}{{ " + expression + " }}"
        for expression in (
            *("strftime_now('%999999Y' * 2000)", "'%300000000d' is odd", "'%300000000d' is divisibleby(1)"),
            *("'{:3{}}'.format(1, '00000000')", "'{:{:0<9}}'.format(1, 3)", "range(2000) | join([big])"),
            *("[(big | safe).upper] * 2000", "([n] * 1500) | sort(attribute='x') | length"),
            *("([n] * 1500) | join(attribute='x')", "range(2000) | groupby('x', default=big) | length"),
            *("range(2000) | map(attribute='x', default=big) | sort | length", "big.rfind('xy' + big[:10000])"),
            *("{}.fromkeys(range(0, 1500 * (2 ** 61 - 1), 2 ** 61 - 1))", "('www.a.org ' * 200) | urlize(target=big)"),
        )
    ),
    "{{ " + "(" * 5000 + ")" * 5000 + " }}",
    "{{ range(999) | select('in', ['a'] * 5000) | list }}",
    "{% set a = ['a'] * 5000 %}" + "{% if 1 in a %}{% endif %}" * 200,
    "".join(f"{{% if v{n} %}}{{% endif %}}" for n in range(1500)),
    "x" * 300_000,
]


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source[-70:])
def test_a_runaway_template_is_stopped_in_bounded_memory(source, monkeypatch):
    monkeypatch.setattr(budget, "WORK", budget.WORK // 64)
    monkeypatch.setattr(budget, "LARGEST_VALUE", budget.LARGEST_VALUE // 16)
    tracemalloc.start()
    try:
        with pytest.raises(TextError, match=r"far more work|far larger|recursion|limit|too big|lipsum"):
            ChatTemplate(source, {}).render(HELLO)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{{ range(999) | select('in', ['a']) | list }}",
        "{{ messages[0].content.zfill(999) | selectattr('0.0.0.0.x') | list }}",
        "{% set x = messages %}" + "{% if x in x %}{% endif %}" * 200,
        "{% set x = 7 %}" + "{% if x // x %}{% endif %}" * 200,
    ],
    ids=["test", "attribute", "comparison", "division"],
)
def test_the_clock_is_read_where_a_template_makes_nothing(source, monkeypatch):
    """Each reading of this clock is a twentieth of a second later."""
    monkeypatch.setattr(budget, "time", types.SimpleNamespace(thread_time=itertools.count(0, 0.05).__next__))
    with pytest.raises(TextError, match="seconds"):
        ChatTemplate(source, {}).render(HELLO)


def test_a_template_that_would_take_long_to_compile(monkeypatch):
    monkeypatch.setattr(template, "MOST_NODES", 100)
    with pytest.raises(TextError, match="201 syntax nodes"):
        ChatTemplate("{{a}}" * 200, {})


def test_a_slow_template_is_stopped(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", -1)
    with pytest.raises(TextError, match="seconds"):
        ChatTemplate(cases.CHATML, {}).render(HELLO)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_template_errors_name_the_cause(source, words):
    with pytest.raises(TextError, match=words):
        ChatTemplate(source, {}).render(HELLO)


def test_a_long_conversation_is_within_the_budget():
    messages = [{"role": "user", "content": "word " * 2000}] * 500
    assert ChatTemplate(cases.CHATML, {}).render(messages).count("word") == 1_000_000
