"""Tool calls and reasoning: each format as data, and the grammar and the parser that follow from it."""
