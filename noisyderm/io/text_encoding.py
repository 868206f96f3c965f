"""Detection of a text file's encoding."""

import codecs
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from noisyderm.errors import InputError

# What spreadsheet programs write. Further candidates would mostly add wrong guesses.
_LEGACY_ENCODINGS = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp932",
                     "gb18030", "big5", "cp949", "euc-jp", "koi8-r", "cp866", "iso8859-2", "mac-roman",
                     "cp850")  # fmt: skip
_NON_ASCII_CELL = re.compile(rb"[^,;\t\r\n\x80-\xff]{0,40}+[\x80-\xff][^,;\t\r\n]{0,80}")
_SYMBOLS = bytes(range(128)) + "°µ±²×–—‘’“”…€\xa0".encode("cp1252")  # no evidence of a language
_UTF8_LETTER = re.compile(rb"[\xc3-\xc5\xce-\xd1][\x80-\xbf]")


class EncodingGuess(NamedTuple):
    encoding: str
    note: str = ""  # for a legacy encoding that the user did not give
    error: str = ""  # if the guess is too uncertain for class names


def _guess_legacy_encoding(content: bytes, name: str) -> EncodingGuess:
    """Rank the encodings on the distinct non-ASCII cells, which the rest of a table would outweigh."""
    import chardet

    lines = islice((line for line in content.splitlines() if not line.isascii()), 20_000)
    cells = list(dict.fromkeys(_NON_ASCII_CELL.findall(b"\n".join(lines))))
    sample = b" %b " % b" ".join(cells)
    results = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=[*_LEGACY_ENCODINGS, "utf-8"], compat_names=False
    )
    scores: dict[str, float] = {}  # best first, with one encoding for each distinct text
    encodings_by_text = {sample.decode("cp1252", "replace"): "cp1252"}
    for result in results:
        encoding = encodings_by_text.setdefault(
            sample.decode(result["encoding"] or "cp1252", "replace"), result["encoding"] or "cp1252"
        )
        with suppress(UnicodeError):
            content.decode(encoding)
            scores.setdefault(encoding, result["confidence"])
    best_score, second_score, *_ = [*scores.values(), 0, 0]
    # Western European text has few non-ASCII letters, so its scores are low and close to those of other encodings.
    if scores.get("cp1252", -1) >= 0.6 * best_score or not sample.translate(None, _SYMBOLS):
        encoding = "cp1252"
        is_certain = not _UTF8_LETTER.search(sample)  # else UTF-8 with some invalid bytes
    else:
        encoding = next(iter(scores), "latin-1")
        is_certain = best_score >= max(0.15, 2 * second_score)
    examples = {
        candidate: b", ".join(cells[:4]).decode(candidate, "replace")[:80]
        for candidate in [encoding, *islice(scores, 3), "cp1252"]
    }
    note = f"{name} is read as {encoding}, which gives {examples[encoding]!r}; --data.encoding overrules this."
    error = f"{name} is not valid UTF-8, and its encoding is ambiguous. Save it as UTF-8, or set one such as:"
    error += "".join(f"\n  --data.encoding {candidate}, which gives {text!r}" for candidate, text in examples.items())
    return EncodingGuess(encoding, note, "" if is_certain else error)


def detect_encoding(content: bytes, name: str, requested: str | None, stored: str | None = None) -> EncodingGuess:
    """Return ``requested``, or else a Unicode encoding, or else ``stored``, or else a guess at a legacy encoding."""
    encoding = requested or "utf-8"
    if not requested and b"\0" in content[:100]:
        import chardet

        encoding = chardet.detect(content[:1000], compat_names=False)["encoding"] or encoding  # UTF-16 or UTF-32
    try:
        content.decode(encoding)
    except LookupError as error:
        raise InputError(f"data.encoding is {encoding!r}; expected a name such as utf-8, cp1251 or gbk") from error
    except UnicodeError as error:
        if requested or encoding != "utf-8" or content.startswith(codecs.BOM_UTF8):
            raise InputError(f"{name} is not {encoding} text ({error}); set --data.encoding") from error
        if stored and not stored.startswith("utf"):
            return detect_encoding(content, name, stored)
        return _guess_legacy_encoding(content, name)
    encoding = codecs.lookup(encoding).name
    return EncodingGuess("utf-8-sig" if encoding == "utf-8" and content.startswith(codecs.BOM_UTF8) else encoding)
