"""Who is who in a job: from the facts that its processes recorded to its ranks, attempts, outcome and MLflow runs.

Nothing here reads a file or a clock, beyond `Facts.of`. The sampler, the finalizer and every command ask the same
functions, so they cannot disagree for long. Start at `job.Job`.
"""
