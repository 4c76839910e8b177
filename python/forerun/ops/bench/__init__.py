"""Times the ops: `python -m forerun.ops.bench`."""
