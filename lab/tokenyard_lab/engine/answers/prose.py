"""What the simulated model says: that it is simulated, in sentences that fall well into tokens.

A token is four bytes. A wording is used only at an offset where no character is split between two
tokens, and no token ends in a space. So a text that is cut at any token, and then trimmed by a
chat template, tokenizes as it was generated.
"""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence

# All whitespace, so a template that trims takes off a whole token.
_PARAGRAPH_BREAK = b"  \n\n"

_HEADINGS = (b"Overview", b"In short", b"A sample", b"A note first", b"To be honest", b"Good day")
_OPENING = (
    "This answer|This reply|This text|What you read|All of this|Every word|Each word here|"
    "The answer|The text below|What follows|My answer|My reply|Everything here|This message / "
    "comes from|is from|is written by|is made by|was made by|was written by|came from|is sent by|"
    "is produced by / a simulated engine.|a simulator.|the simulator.|an engine simulator.|"
    "the simulated engine.|a pretend engine.|a simulation.",
    "No model|No real model|No language model / has read|has seen|read|saw / "
    "your message.|your question.|what you wrote.|your prompt.",
    "Its timing|Its pace|The timing|Its speed|The pace / follows|is based on|comes from|rests on / "
    "a model of|an estimate for|estimates for / a real GPU.|real GPUs.|real hardware.|real cards.",
)
"""A sentence is parts between slashes, and a part is any one of its wordings."""
_TOPICS = (
    (
        "The gateway|The router|Our gateway|A gateway / sent|routed|passed|gave / "
        "your request|this request|the request / to one pod.|to a pod.|to a replica.|"
        "to one replica.",
        "It weighs|It compares|It considers|It looks at / each pod's|every pod's|their|the pods' / "
        "load and cache.|queue and cache.|cache and load.|speed and cache.",
        "A second turn|The next turn|A follow-up|Another turn / can reuse|may reuse|often reuses|"
        "can keep / the cached prompt.|what is cached.|this prefix.|the same cache.",
    ),
    (
        "If a pod fails,|When a pod dies,|Should a pod fail,|If an engine dies, / another|"
        "a second one|another one|its peer / carries on.|takes over.|continues.|finishes the job.",
        "The client|Your client|The caller|A client / still gets|receives|still reads|gets / "
        "one whole answer.|the whole answer.|a complete answer.|every token.",
        "A drill|One drill|Any drill|A quick drill / will show|can show|shows|demonstrates / "
        'such a "failover".|this "failover".|how it works.|that at work.',
    ),
    (
        "As traffic grows,|When load rises,|Under more load,|With more traffic, / the autoscaler|"
        "the operator|tokenyard / adds replicas.|starts replicas.|adds GPUs.|scales up.",
        "It picks|It chooses|It prefers|It looks for / the cheapest|the least costly / "
        "GPUs that suffice.|mix that suffices.|adequate GPUs.|adequate mix.|GPUs that will do.",
        "Quiet models|Idle models|Rarely used models|Small models / can share|may share|can split|"
        "can live on / one GPU.|a GPU.|a single GPU.|one card.",
    ),
    (
        "Real answers|Actual answers|Useful answers|Real replies / need|take|call for|require / "
        "vLLM or llama.cpp.|a real engine.|llama.cpp or vLLM.|an actual engine.",
        "Until then,|Meanwhile,|For now,|Till then,|In the meantime, / these words|the words|"
        "these lines|the lines|my words / are only|are just|are|remain|are simply / "
        "a naïve stand-in.|naïve filler.|a stand-in.|filler.|placeholders.",
    ),
)


def _fits(sentence: bytes, offset: int) -> bool:
    # Whatever comes next starts with a space.
    text = bytes(offset) + sentence + b" "
    return b" " not in text[3::4] and all(byte & 0xC0 != 0x80 for byte in text[::4])


@functools.cache
def _wordings(sentences: Sequence[str], offset: int | None) -> Sequence[bytes]:
    """The first sentence's wordings from which the rest can end on a token's boundary.

    `offset` is None at the start of a paragraph.
    """
    parts = [part.split("|") for part in sentences[0].split(" / ")]
    lead, offset = ("", 0) if offset is None else (" ", offset)

    def can_go_on(at: int) -> bool:
        return bool(_wordings(sentences[1:], at)) if sentences[1:] else at == 0

    wordings = ((lead + " ".join(each)).encode() for each in itertools.product(*parts))
    return [it for it in wordings if _fits(it, offset) and can_go_on((offset + len(it)) % 4)]


def passage(seed: int, at_least_bytes: int) -> bytes:
    """Whole paragraphs in whole tokens. A longer passage of the same seed starts with this one."""
    text = bytearray()
    paragraphs = _paragraphs(random.Random(seed))
    while len(text) < at_least_bytes:
        text += next(paragraphs)
    return bytes(text)


def _paragraphs(source: random.Random) -> Iterator[bytes]:
    yield source.choice(_HEADINGS) + _paragraph(_OPENING, source)
    for topic in itertools.cycle(_TOPICS):
        yield _paragraph(topic, source)


def _paragraph(sentences: Sequence[str], source: random.Random) -> bytes:
    text = b""
    for at in range(len(sentences)):
        text += source.choice(_wordings(sentences[at:], len(text) % 4 if text else None))
    return _PARAGRAPH_BREAK + text
