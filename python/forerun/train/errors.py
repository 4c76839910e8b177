class TrainError(Exception):
    """Bad input, with a message that names the cause and the fix."""
