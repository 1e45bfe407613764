"""How each GGUF pre-tokenizer cuts text into words.

Each pattern in turn cuts the pieces that the one before left, and what lies between matches is a piece too. These are
the cuts that llama.cpp makes, which for a few models differ from the publisher's: it knows the case of ASCII letters
only, and a range of code points never takes in white space.
"""

_DEEPSEEK_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_AFMOE_SCRIPTS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff"
)
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|" + _HAN_AND_KANA
)
_KIMI_HAN = "\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"

_CLITIC = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_AFTER_THOUSANDS = rf"\P{{N}}*+{_THOUSANDS}|\P{{N}}+"  # no cut before a number's first group
_LINES = r"[^\n]+|\n+"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK = rf"{_DEEPSEEK_WORDS}[\r\n]*|{_SPACES}"
_JAIS_SPACES = "|".join([r"\s*[\r\n]+", *(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"])
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CAMEL_CASE = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_ANY_CASE = rf"{_LEAD}[\p{{L}}\p{{M}}]+(?:{_CLITIC})?"


def _gpt4(number: str, *, word: str = r"\p{L}+", signs: str = _SIGNS + r"[\r\n]*", spaces: str = _SPACES) -> str:
    return f"{_CLITIC}|{_LEAD}{word}|{number}|{signs}|{spaces}"


def _gpt4o(word: str, number: str) -> str:
    return rf"{word}|{number}|{_SIGNS}[\r\n/]*|{_SPACES}"


SPLITS: dict[str, tuple[str, ...]] = {
    "afmoe": (_AFTER_THOUSANDS, f"[{_AFMOE_SCRIPTS}]+", _DEEPSEEK),
    "aya": (_AFTER_THOUSANDS, _gpt4o(_ANY_CASE, _DIGITS)),
    "bloom": (_BLOOM,),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-llm": (
        r"[\r\n]",
        rf"\s?[{_DEEPSEEK_CASED}]+",
        r"\s?[!-/:-~！-／：-～‘-‟、。]+",
        r"\s+\z",
        _DEEPSEEK_SCRIPTS,
        r"\p{N}+",
    ),
    "deepseek-v3": (_DIGITS, _HAN_AND_KANA, _DEEPSEEK),
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "exaone-moe": (_gpt4(_DIGIT, word=r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", signs=_SIGNS + r"[\r\n/]?"),),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "gemma4": (_LINES,),
    "gpt-4o": (_gpt4o(f"{_CAMEL_CASE}(?:{_CLITIC})?", _DIGITS),),
    "gpt2": (_GPT2,),
    "jais-2": (_gpt4(_DIGITS, spaces=_JAIS_SPACES),),
    "k2-horizon": (_gpt4(_DIGITS, word="[\\p{L}\\p{M}\u200c\u200d]+").replace("'(?:[sS", "'(?:[sSſ"),),
    "kimi-k2": (
        rf"[{_KIMI_HAN}]+|{_LEAD}[\p{{L}}&&[^{_KIMI_HAN}]]+(?:{_CLITIC})?|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}",
    ),
    "laguna": (_LINES, _gpt4(_DIGIT)),
    "lines": (_LINES,),
    "llama3": (_gpt4(_DIGITS),),
    "minicpm5": (_DIGITS, _gpt4(r"\p{N}+")),
    "qwen2": (_gpt4(_DIGIT),),
    "qwen35": (_gpt4(_DIGIT, word=r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),),
    "seed-coder": (_gpt4(_DIGIT, signs=_SIGNS),),
    "spark2_5": (_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORDS}|[\r\n]|\s+(?!\S)|\s+", _DIGIT),
    "starcoder": (_DIGIT, _GPT2),
    "tekken": (_gpt4o(_CAMEL_CASE, _DIGIT),),
    "tekken-num3": (_gpt4o(_CAMEL_CASE, _THOUSANDS),),
    "ufakzeka": (_gpt4(_DIGIT).removeprefix(_CLITIC + "|"),),
    "viking": (_BLOOM, _DIGIT),
    "youtu": (_YOUTU_SCRIPTS, _gpt4o(_ANY_CASE, _DIGIT)),
}
