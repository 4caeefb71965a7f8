"""Keeps text that comes from a model or a file on one line, and visible."""


def printable(text: str) -> str:
    """What cannot be seen is spelled as in Python. A newline or an escape sequence could forge a verdict."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
