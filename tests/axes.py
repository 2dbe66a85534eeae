"""Where axes meet, the suite takes each value of each axis, and leaves their product to `./dev matrix`.

A parametrised test that is marked `covering` keeps a few cases in which each argument has each of its values.
`covering(release=["sdxl-base"])` looks only among the cases with those values. Several marks add up.
"""

import random

# One release of each family. A family that is added here joins every product.
FAMILIES = ["sdxl-base", "sd3.5-medium", "flux1-dev", "flux2-klein-base-4b"]
UNPADDED = ["z-image", "krea2-raw", "anima", "qwen-image"]  # whose captions keep their own lengths
FAMILIES += ["sd1.5", *UNPADDED]
WITH_CLIP = ["sdxl-base", "sd3.5-medium", "flux1-dev", "sd1.5"]

OPTIMIZERS = ["adamw", "adamw8bit", "lion", "lion8bit", "adafactor", "prodigy", "schedule_free", "sgd"]
OPTIMIZERS += ["came", "muon", "prodigy_schedule_free"]


def covering(cases, values_of):
    """Few of the cases that have all of their values between them, and the same ones every time."""
    left = [(case, set(enumerate(values_of(case)))) for case in cases]
    random.Random(0).shuffle(left)
    chosen = []
    while left:
        best, seen = max(left, key=lambda pair: len(pair[1]))
        chosen.append(best)
        left = [(case, unseen) for case, values in left if (unseen := values - seen)]
    return chosen


def among(cases, wanted):
    """All of them if none fits, so that a case which is named on the command line runs."""
    return [case for case in cases if all(case.callspec.params[name] in wanted[name] for name in wanted)] or cases


def left_out(items):
    """Those of pytest's items that only the full product has."""
    products = {}
    for item in items:
        if item.get_closest_marker("covering"):
            products.setdefault(item.function, []).append(item)
    others = set()
    for cases in products.values():
        others.update(cases)
        for mark in cases[0].iter_markers("covering"):
            others.difference_update(
                covering(among(cases, mark.kwargs), lambda case: map(repr, case.callspec.params.values()))
            )
    return others
