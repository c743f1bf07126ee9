"""Others' words, made safe for a terminal or a log."""


def printable(text: str) -> str:
    """With a space for each line break, escape code or other control character."""
    return "".join(each if each.isprintable() else " " for each in text)
