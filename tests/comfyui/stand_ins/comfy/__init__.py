"""Small stand-ins for the parts of ComfyUI that the nodes use."""
