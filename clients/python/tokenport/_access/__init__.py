"""What both tiers do about keys: read their file, follow its changes, and hold each key to its limits."""
