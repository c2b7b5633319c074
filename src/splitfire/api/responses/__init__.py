"""/v1/responses, without stored state: every request carries its whole history."""
