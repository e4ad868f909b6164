"""The alignment methods. Each composes an initialization, a matcher and a map fitter."""
