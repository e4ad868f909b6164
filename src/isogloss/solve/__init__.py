"""The alignment problem, the self-learning loop that alternates matching and fitting, and the map fitters."""
