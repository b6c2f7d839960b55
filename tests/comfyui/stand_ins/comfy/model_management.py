import torch

cancelled = False


class InterruptProcessingException(BaseException):
    pass


def throw_exception_if_processing_interrupted():
    if cancelled:
        raise InterruptProcessingException


def get_torch_device():
    return torch.device("cpu")


def free_memory(memory_required, device):
    pass
