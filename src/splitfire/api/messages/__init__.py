"""/v1/messages, the Anthropic API."""
