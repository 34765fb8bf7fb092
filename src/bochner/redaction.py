"""Removing credentials from the URLs in a text."""

import re

# A password may hold a slash or a question mark. Digits and a slash after the colon are a port and a path.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@]+:(?!\d+/|[:/\\])\S*?@(?=[^@/\s]*(?:[/\s]|$))|[^/\s]*@)")
# Some file systems strip the scheme and keep the login as the first component of the path.
_PATH_LOGIN = re.compile(r"(?:(?<![^\s'\"(])/?|(?<=:///))[^\s/\\:@'\"(]+:[^\s/\\@]+@(?=[\w.-]+(?::\d+)?(?:/|$))")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def redact_credentials(text: str) -> str:
    """Return `text` without the user information and the query string of each URL in it."""
    return _QUERY.sub(r"\1", _PATH_LOGIN.sub("", _USER_INFO.sub("", text)))
