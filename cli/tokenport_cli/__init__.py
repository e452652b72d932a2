"""The commands: the only place that joins the two tiers."""
