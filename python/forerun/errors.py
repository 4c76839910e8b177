class Error(ValueError):
    """Bad input, or a machine that cannot do what was asked. The message names the cause and the fix."""


class PromptTooLong(Error):
    """A prompt leaves no room in the context for an answer."""
