"""Where an engine runs. Token ids go in and token events come out."""
