"""Text that is safe to show: without the credentials of URLs, and without control characters."""

import re

# Elsewhere a name alone is no secret, as in abfs://container@account.
_LOGIN = re.compile(r"\b(https?://)[^\s/?#\"'<>,]*@|(://)[^\s/:?#\"'<>]*:[^\s/\"'<>]*@")
_QUERY = re.compile(r"(?<=\S)\?([\w.%~-]+=[^\s'\"]*?)(?=[.,;:)\]]*(?:[\s'\"]|$))")
# The names under which URLs, connection strings and headers carry a credential.
_CREDENTIAL = (
    r"(?:[\w.-]*[_.-])?(?:password|passwd|pwd|secret|token|sig|signature|credentials?|authorization|auth|cookie|hmac|jwt"
    r"|(?:api|access|account|auth|private|secret|subscription)[_-]?key(?:[_-]?id)?|(?:access|session|auth)token)_*"
    r"|key|awsaccesskeyid|googleaccessid|key-pair-id|sharedaccess(?:key|signature)"
)
_CREDENTIAL_NAME = re.compile(_CREDENTIAL, re.IGNORECASE)
_SETTING = re.compile(rf"(?<![^\s;])(?:{_CREDENTIAL})\s*=\s*(?:'[^']*'|\{{[^}}]*\}}|[^\s;]*);?", re.IGNORECASE)
# These come with a signature, and change when it is renewed.
_SIGNING = re.compile(r"x-(?:amz|goog)-.*|expires|policy|s[eptvr]|spr|sk(?:oid|tid|[tesv])", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """Return the text without the logins and the known credential parameters of its URLs."""
    if "@" in text:
        text = _LOGIN.sub(r"\1\2", text)
    return _QUERY.sub(_public_query, text) if "?" in text else text


def _public_query(query: re.Match[str]) -> str:
    parameters = [(parameter.partition("=")[0], parameter) for parameter in query[1].split("&")]
    if not any(is_credential(name) for name, _ in parameters):
        return query[0]
    kept = [parameter for name, parameter in parameters if not is_credential(name) and not _SIGNING.fullmatch(name)]
    return f"?{'&'.join(kept)}" if kept else ""


def is_credential(name: str) -> bool:
    """Whether a parameter, a setting or a header with this name contains a credential."""
    return bool(_CREDENTIAL_NAME.fullmatch(name))


def without_credentials(name: str) -> str:
    """Return a shard's name without secrets. That includes those of a connection string, as in "host=a password=b"."""
    name = without_secrets(name)
    return _SETTING.sub("", name).strip() if "=" in name else name


def printable(text: str) -> str:
    """Escape control characters, so that the text is one line and cannot control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
