"""The classes of request size by which demand is counted, planned for and routed."""

PROMPT_CLASSES = 11
"""Up to 128 tokens, up to 256, and so on by doubling. The last is everything over 65,536."""
OUTPUT_CLASSES = 5
"""Up to 32 tokens, 128, 512, 2,048, and longer."""

BYTES_PER_TOKEN = 4
"""A guess, for text that has not been tokenized."""


def prompt_class(prompt_tokens: int | None, prompt_bytes: int = 0) -> int:
    """From what is known on arrival, so that the meter and the router always agree."""
    tokens = prompt_tokens or prompt_bytes // BYTES_PER_TOKEN or 1
    return min(((tokens - 1) >> 7).bit_length(), PROMPT_CLASSES - 1)


def output_class(output_tokens: int) -> int:
    doublings = (max(output_tokens - 1, 0) >> 5).bit_length()
    return min((doublings + 1) // 2, OUTPUT_CLASSES - 1)


def typical_prompt_tokens(prompt_class: int) -> int:
    return 96 << prompt_class
