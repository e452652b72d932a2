"""How a model writes a thought, an answer and a call: one description, and the parser, grammar and history from it."""
