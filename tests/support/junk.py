"""Seeded damage to JSON values."""

JUNK = [
    None,
    True,
    -1,
    0,
    0.5,
    3,
    10**400,
    1e308,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    [1, 2],
    {},
    {"a": {}},
]


def mutate(value, rng):
    if not value or not isinstance(value, dict | list):
        return rng.choice(JUNK)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutate(value[key], rng) if rng.random() < 0.7 else rng.choice(JUNK)
    return value
