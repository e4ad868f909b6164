"""90% intervals for proportions."""

import math

Z_90 = 1.645  # the standard normal quantile of a two-sided 90% interval


def compute_wilson_interval(proportion: float, count: float) -> tuple[float, float]:
    """Return the 90% Wilson score interval of a `proportion` that was observed in `count` independent trials."""
    prior_count = Z_90**2
    centre = (proportion * count + prior_count / 2) / (count + prior_count)
    radius = Z_90 * math.sqrt(proportion * (1 - proportion) * count + prior_count / 4) / (count + prior_count)
    return round(centre - radius, 3), round(centre + radius, 3)
