"""The survey's vector: rows of fixed bins, to each of which a patient adds a bounded share."""

CHANNELS = 8
"""The channels whose values are surveyed. Any further ones are taken not to be CT."""
POINTS = 200
"""What a patient adds to a row of `hounsfield`. To any other row a patient adds at most 1."""
MOST_PATIENTS = 1_000_000
UNIT = 1024
"""Under DP a patient adds this to one bin of `scan`, and to one bin of `side`."""
SENSITIVITY = 1449
"""The L2 norm of that, rounded up."""


def tables(classes: int, private: bool) -> dict[str, tuple[int, int]]:
    """Return the rows and bins of each table, in the vector's order. `scales` names the bins."""
    if private:
        return {"scan": (3, 4), "side": (1, 6), "noise": (1, 16)}
    return {
        "kind": (1, 2),
        "images": (1, 80),
        "channels": (1, 256),
        "sides": (3, 544),
        "spacing": (3, 768),
        "extent": (3, 768),
        "units": (CHANNELS, 5),
        "brightness": (CHANNELS, 48),
        "hounsfield": (CHANNELS, 420),
        "classes": (classes, 2),
        "area": (classes, 116),
        "volume": (classes, 144),
        "thickness": (classes, 68),
    }


def survey_length(classes: int, private: bool) -> int:
    return sum(rows * bins for rows, bins in tables(classes, private).values())
