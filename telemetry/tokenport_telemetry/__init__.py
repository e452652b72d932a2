"""What both tiers use to show their work: metrics, traces and logs."""
