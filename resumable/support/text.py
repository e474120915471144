"""Text that is safe to show: without the passwords and signatures of URLs, and without control characters."""

import re

# Elsewhere a name alone is no secret, as in abfs://container@account.
_LOGIN = re.compile(r"\b(https?://)[^\s/]*@|(://)[^\s/:]*:[^\s/]*@")
_QUERY = re.compile(r"(?<=\S)\?(?:[\w.%~-]+=|(?=\w{16}))[^\s'\"]*?(?=[.,;:)\]]*(?:[\s'\"]|$))")


def without_secrets(text: str) -> str:
    if "@" in text:
        text = _LOGIN.sub(r"\1\2", text)
    return _QUERY.sub("", text) if "?" in text else text


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
