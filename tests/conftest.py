from hypothesis import settings

# Seeded, so that a failure repeats; no deadline, so that a busy machine fails nothing.
settings.register_profile("farebox", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("farebox")
