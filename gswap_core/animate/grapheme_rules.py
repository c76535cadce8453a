"""Rule-based conversion of English graphemes to visemes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby

# The rules are tried in order at each index of a word. Multiple visemes divide the duration of the matched letters. An
# empty viseme list marks silent letters.
_GRAPHEME_RULES = [
    (re.compile(pattern), visemes.split())
    for pattern, visemes in (
        (r"^[PK](?=N)|^P(?=S)|^W(?=R)|(?<=M)B$|B(?=T)|(?<=[AEIOU])GH|'", ""),
        (r"(?<=[AEIOUY][^AEIOU])E(?=[SD]?$)|(?<=[AEIOUY][^AEIOU]{2})E$", ""),
        (r"PH|[FV]+", "FF"),
        (r"[PBM]+", "PP"),
        (r"TH", "TH"),
        (r"T?CH|SH|J|TI(?=ON)", "CH"),
        (r"QU", "kk ou"),
        (r"OO|EW|UE|(?<=Y)OU|WH?|(?<=^[TD])O$", "ou"),
        (r"O[UW]", "oh ou"),
        (r"O[IY]", "oh ih"),
        (r"A[UW]|A(?=LL)|OA?", "oh"),
        (r"IGH|^I$|I(?=[^AEIOU]E$)|(?<=^[BM])Y$", "aa ih"),
        (r"E[EA]|IE|[IY]", "ih"),
        (r"[AE][IY]|E|U", "E"),
        (r"A", "aa"),
        (r"[SZX]+|C(?=[EIY])", "SS"),
        (r"R+", "RR"),
        (r"NG|[CKGQH]+", "kk"),
        (r".", "DD"),
    )
]


def graphemes_to_visemes(letters: list[tuple[str, float]]) -> Iterator[tuple[str, float]]:
    """Yield the name and start time, in seconds, of each viseme for the timestamped `letters`."""
    for is_space, letter_group in groupby(letters, lambda letter: letter[0] == " "):
        if not is_space:
            characters, times = zip(*letter_group, strict=True)
            yield from _word_to_visemes("".join(characters), times)


def _word_to_visemes(word: str, times: tuple[float, ...]) -> Iterator[tuple[str, float]]:
    index = 0
    while index < len(word):
        match, visemes = next(
            (candidate_match, visemes)
            for pattern, visemes in _GRAPHEME_RULES
            if (candidate_match := pattern.match(word, index))
        )
        # A diphthong's second viseme starts at least 0.08 s after the first, even if one letter spells both.
        yield from zip(visemes, (times[index], max(times[match.end() - 1], times[index] + 0.08)), strict=False)
        index = match.end()
