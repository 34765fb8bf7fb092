"""Rewriting the time zones of dates in text as ISO 8601 offsets.

dateutil, which pandas uses, reads GMT+0900 with the POSIX sign, and resolves abbreviations by the local time zone.
"""

import pyarrow as pa
import pyarrow.compute as pc

# Abbreviations with several meanings in wide use (AST, BST, CST, IST) are absent, and so are refused.
_OFFSETS = {
    "+00:00": "UTC|GMT|UT|WET",
    "+01:00": "CET|WEST",
    "+02:00": "CEST|EET|SAST",
    "+03:00": "EEST",
    "+08:00": "HKT|SGT|AWST",
    "+09:00": "JST|KST",
    "+10:00": "AEST",
    "+11:00": "AEDT",
    "+12:00": "NZST",
    "+13:00": "NZDT",
    "-04:00": "EDT",
    "-05:00": "EST|CDT",
    "-06:00": "MDT",
    "-07:00": "MST|PDT",
    "-08:00": "PST|AKDT",
    "-09:00": "AKST",
    "-10:00": "HST",
}
_TIME = r"(?i)(:\d\d(?:\.\d+)?(?: ?[AP]M)?)"
_ZONE_NAME = r"(?i):\d\d.*(?:[a-z]{3}|[a-z][a-ln-z]|[b-oq-z]m|[\d ][a-y](?: |$))"  # letters other than AM, PM and Z


def normalize_time_zones(text: pa.Array) -> pa.Array:
    """Replace GMT+0900, UTC+9 and the like, and unambiguous abbreviations, with offsets."""
    if not pc.any(find_zone_names(text)).as_py():
        return text
    for pattern, replacement in [
        (rf"{_TIME} ?(?:GMT|UTC|UT) ?([+-])(\d)((?::?\d\d)?)($| )", r"\1\20\3\4\5"),
        (rf"{_TIME} ?(?:GMT|UTC|UT) ?([+-]\d\d)", r"\1\2"),
        (rf"{_TIME} ?([+-]\d\d(?::?\d\d)?|Z)(?: ?\(.*\)| ?\[.*\]| [A-Z]+)$", r"\1\2"),  # the offset decides
    ]:
        text = pc.replace_substring_regex(text, pattern, replacement)
    for offset, names in _OFFSETS.items():
        if not pc.any(find_zone_names(text)).as_py():
            break
        text = pc.replace_substring_regex(text, rf"{_TIME} ?(?:{names})($| \d{{4}}$)", rf"\1 {offset}\2")
    return text


def find_zone_names(text: pa.Array) -> pa.Array:
    """Whether each cell has a word other than AM, PM or Z after its time."""
    return pc.match_substring_regex(text, _ZONE_NAME)
