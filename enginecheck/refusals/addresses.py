"""A URL's secrets: the user and password before its host, and its query, which may be a signature."""

import os
import re
from typing import NamedTuple

_SCHEME = r"(?i:\b[a-z0-9+]{1,32}:/{2,}|\bhttps?:/+)"  # a URL that was taken for a path has lost a slash
_HOST = r"(\[[^\]/]+\]|[^:/?#@\[\]]+)(?::([0-9]{1,5}))?(?=[/?#]|\Z)"
_EVIDENT_HOST = r"(?i)\[.*|localhost|[0-9]+(\.[0-9]+){3}|.+\.[a-z][a-z0-9-]+\.?"


class Address(NamedTuple):
    """What follows `scheme://`. `ambiguous` means that a password could end at another `@`; the last was taken."""

    userinfo: str | None
    rest: str
    ambiguous: bool = False


def split_userinfo(text: str) -> Address:
    """Split off `user:password@`, also where the password has a `/`, `?` or `#` that was not percent-encoded."""
    authority = re.split(r"[/?#]", text, maxsplit=1)[0]
    start = authority.rfind("@") + 1
    standard = Address(text[: start - 1] if start else None, text[start:])
    if ":" not in authority or authority.startswith("["):
        return standard
    host = _host(text, start)
    if host and re.fullmatch(_EVIDENT_HOST, host[1]):
        return standard
    later = [found for at in re.finditer("@", text) if at.start() > start and (found := _host(text, at.end()))]
    if host:  # `me:123/abc@example.com/` is a valid URL too, of the host `me`
        later = [each for each in later if each[2] or re.fullmatch(_EVIDENT_HOST, each[1])]
        later = [each for each in later if text.startswith("/", each.end())]
    if later:
        end = later[-1].start()
    elif not host and "@" in text[start:]:  # no valid host follows any `@`
        end = text.rindex("@") + 1
    else:
        return standard
    return Address(text[: end - 1], text[end:], bool(host) or len(later) > 1)


def _host(text: str, start: int) -> re.Match[str] | None:
    found = re.compile(_HOST).match(text, start)
    return found if found and int(found[2] or 0) < 1 << 16 else None


def without_secrets(source: str | os.PathLike[str]) -> str:
    """A source as reports and messages show it: a URL loses its user, password, query and fragment."""
    text = str(os.fsdecode(source))
    if ":/" not in text and "?" not in text:
        return text
    # A URL may have been joined to a folder, and the hub's may have no scheme.
    scheme = re.search(rf"(^\W*|[/=]){_SCHEME}|^(?=(www\.)?(hf|huggingface)\.co/)", text)
    if not scheme:
        return text
    userinfo, rest, ambiguous = split_userinfo(text[scheme.end() :])
    if ambiguous and "?" in (userinfo or ""):  # what follows the last `@` may be the end of a query
        rest = "…"
    return text[: scheme.end()] + re.split(r"[?#]", rest, maxsplit=1)[0]


def without_secrets_in(message: str) -> str:
    """A message that may quote URLs, such as another library's, without their secrets."""
    if ":/" not in message:
        return message
    return re.sub(rf"({_SCHEME}\S+?)(['\"]?[.,:;)]?)(?!\S)", lambda url: without_secrets(url[1]) + url[2], message)
