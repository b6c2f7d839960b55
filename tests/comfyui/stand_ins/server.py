"""A stand-in for ComfyUI's module of this name."""


class PromptServer:
    """It has an `instance` only once a server has started."""
