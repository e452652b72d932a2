"""Text to tokens and back: templates, detokenizing, stops, tools and reasoning."""
