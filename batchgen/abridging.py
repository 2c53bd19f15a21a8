"""Shortens a long text for display."""


def abridge(text: str, most: int) -> str:
    """Keep `most` characters, from both ends."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
