"""Spelling variants of one label, lists of labels, and placeholders for a missing label."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pandas as pd

from noisyderm.errors import InputError

# NA and None are excluded: they are classes in some tables.
_PLACEHOLDER = re.compile(
    r"(?:un|no|not|non|without) ?(?:label(?:l?ed|s)?|annotat(?:ed|ions?))|missing|pending|tbd|not available|blank"
    r"|[nн][/.] ?[adд]|k\. ?a|nan|null|\\n|#(?:n/a|ref!|value!|div/0!|name\?|num!|null!|spill!|calc!)|[–—−?¿.# ]*"
    r"|unknown|unbekannt|inconnue?|desconocid[oa]|desconhecid[oa]|sconosciut[oa]|onbekend|okänd|ukjent|ukendt"
    r"|nieznan[ya]|bilinmiyor|неизвестно|невідомо|未知|不明"
)
# #NV, #¡DIV/0! or #Н/Д (Excel), Err:502 or Fehler:502 (LibreOffice), <NA> (pandas)
_ERROR_VALUE = re.compile(r"#[¡¿]?[^\W\d](?:[^\W\d]|[ /.-])*0?[!?]?|(?:[^\W\d]{3,6}) ?:5[0-3][0-9]|<(?:NA|na)>")
_MISSING_CODE = re.compile(r"[-−][1-9][0-9]*|9+|9+[78]|77+|88+|255|65535")
_QUOTED_ITEMS = re.compile(r"""\[(?:\s*(?:'[^'\\]*'|"[^"\\]*"))+\s*\]""")  # NumPy prints no commas
_DECIMAL_ZEROS = re.compile(r"(?<=[0-9])[.,](0{1,2}|0{4,})(e\+?0+)?$")  # 1,000 may be a thousand


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(text.split())).casefold().rstrip(".")


def _compute_key(text: str) -> str:
    folded = _fold_text(text)
    integer = {"true": "1", "false": "0"}.get(folded) or _DECIMAL_ZEROS.sub("", folded)
    return integer if integer.removeprefix("-").isdigit() else folded


def normalize_labels(labels: pd.Series) -> pd.Series:
    """Give labels that differ only in letter case, spaces or a final full stop their most frequent spelling.

    Of 1, 1.0 and TRUE, 1 is preferred.
    """
    counts: Counter[str] = Counter()
    stripped = {text: " ".join(text.split()) for text in labels.unique().tolist()}
    for text, count in labels.value_counts().to_dict().items():
        counts[stripped[text]] += count
    keys = {spelling: _compute_key(spelling) for spelling in counts}
    preferred_last = sorted(counts, key=lambda text: (keys[text] == _fold_text(text), counts[text], text))
    spellings = {keys[spelling]: spelling for spelling in preferred_last}
    return labels.map({text: spellings[keys[spelling]] for text, spelling in stripped.items()}).astype(str)


def _collect_names(value: object) -> list[str]:
    if isinstance(value, dict):  # Label Studio: choices, rectanglelabels and so on, beside coordinates
        keys = [key for key in value if re.search("(choice|label|class|tag)(s|es)?$|^(value|result)$", str(key))]
        if not keys and value:
            raise InputError(f"The label {str(value)[:80]!r} is not a class or a list of classes")
        value = [value[key] for key in keys]
    if isinstance(value, list | tuple | set):
        return [name for item in value for name in _collect_names(item)]
    return [] if value is None or value == "" else [str(value).strip()]


def parse_list(text: str) -> list[str] | None:
    """Return the distinct names in a JSON, Python or Label Studio list; ``None`` if ``text`` is not a list."""
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return None
    if _QUOTED_ITEMS.fullmatch(text):
        return list(dict.fromkeys(item[1:-1] for item in re.findall(r"""'[^']+'|"[^"]+\"""", text)))
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return list(dict.fromkeys(_collect_names(value))) if isinstance(value, list | tuple | set | dict) else None
    if text[0] == "(" or re.search(r"[][{}]", text[1:-1]):
        return None
    return list(dict.fromkeys(filter(None, map(str.strip, text[1:-1].split(",")))))


def _is_missing_value(text: str) -> bool:
    if _ERROR_VALUE.fullmatch(text) and (text[0] != "#" or text.isupper() or text[-1] in "!?"):  # not a hashtag
        return True
    return bool(text and _PLACEHOLDER.fullmatch(re.sub("[-_ ]+", " ", _fold_text(text)).strip(" ()[]<>")))


def is_placeholder(cells: pd.Series, extra: Collection[str] = ()) -> pd.Series:
    """Return a mask of the cells that stand for a missing value, including those in ``extra``."""
    keys = set(map(_compute_key, extra))
    texts = cells.unique().tolist()
    return cells.isin([text for text in texts if _is_missing_value(text) or (keys and _compute_key(text) in keys)])


@dataclass(frozen=True)
class Placeholders:
    """The user's exceptions to the default placeholders: ``kept`` ones are classes, ``extra`` ones are not."""

    kept: Sequence[str | float] = ()
    extra: Sequence[str | float] = ()

    def match_labels(self, labels: pd.Series) -> pd.Series:
        kept_keys = {_compute_key(str(label)) for label in self.kept}
        if labels.isin(["+", "++", "+++"]).any():
            kept_keys.add("-")
        candidates = labels[is_placeholder(labels, [str(label) for label in self.extra])]
        return labels.isin([text for text in candidates.unique() if _compute_key(text) not in kept_keys])

    def blank_labels(self, labels: pd.Series, notes: list[str]) -> pd.Series:
        """Replace each placeholder with "", and list them in ``notes``."""
        mask = self.match_labels(labels) & (labels != "")
        if mask.any():
            counts = ", ".join(f"{text!r} ({count:,})" for text, count in labels[mask].value_counts().items())
            notes.append(f"Taken for no label: {counts}. --data.keep_labels lists any that are classes.")
        if (labels[~mask] == "NA").any() and "NA" not in self.kept:
            notes.append("'NA' is taken for a class. If it means no label, set --data.blank_labels [NA].")
        return labels.mask(mask, "")

    def check_missing_codes(self, labels: pd.Series) -> None:
        """Reject a number such as -1 or 99 beside two or more classes, unless it continues their numbering."""
        keys = {_compute_key(text) for text in labels.unique().tolist()} - {""}
        codes = set(filter(_MISSING_CODE.fullmatch, keys))
        numbers = [int(key) for key in keys - codes if key.isdecimal() and len(key) < 10]
        limit = 2 * max(numbers, default=0)
        codes = {code for code in codes if not code.isdecimal() or int(code) > limit}
        suspects = sorted(codes - {_compute_key(str(label)) for label in self.kept})
        if suspects and len(keys - codes) > 1:
            listed = f'"[{",".join(suspects)}]"'
            raise InputError(
                f"Beside {', '.join(sorted(keys - codes)[:6])}, the label {' or '.join(suspects)} may mean no label or"
                f" be a class. Set --data.blank_labels {listed} for the first, or --data.keep_labels {listed}"
            )
