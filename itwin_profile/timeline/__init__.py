"""What the GPUs and the training thread did in any span of a job. It computes, and writes nothing.

Start at `gpus.usage`. Only `usage.py` can be imported without NumPy, and the sampler uses that too.
"""
