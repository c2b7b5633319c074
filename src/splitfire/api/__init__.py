"""The HTTP APIs. Each only translates: a body into a job, and the job's results into a response."""
