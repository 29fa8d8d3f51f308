"""UTC offsets of time zone abbreviations."""

# Hours ahead of UTC. CST, IST and AST are ambiguous, so they are omitted.
NORTH_AMERICAN_OFFSETS = {
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10,
    "ADT": -3, "NST": -3.5, "NDT": -2.5,
}  # fmt: skip
_ZONE_OFFSETS: dict[str, float] = NORTH_AMERICAN_OFFSETS | {
    "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "WAT": 1,
    "CAT": 2, "SAST": 2, "EAT": 3, "PKT": 5, "WIB": 7, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AWST": 8, "ACST": 9.5,
    "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "BRT": -3,
}  # fmt: skip


def format_zone_offsets(extra_offsets: dict[str, float]) -> dict[str, str]:
    """Return the UTC offset, formatted as -0500, of each known abbreviation and each in `extra_offsets` (hours)."""
    return {
        name: f"{'-' if hours < 0 else '+'}{int(abs(hours)):02}{round(abs(hours) % 1 * 60):02}"
        for name, hours in (_ZONE_OFFSETS | extra_offsets).items()
    }
