import torch


def prepare_noise(latent_image, seed, noise_inds=None):
    """A whole batch is drawn at once. With indices, pictures are drawn in turn and picked."""
    generator = torch.manual_seed(seed)
    if latent_image.is_nested:
        return latent_image
    if noise_inds is None:
        return torch.randn(latent_image.shape, generator=generator).to(latent_image.dtype)
    shape = latent_image.shape[1:]
    drawn = [torch.randn(shape, generator=generator) for _ in range(max(noise_inds) + 1)]
    return torch.stack(drawn)[noise_inds].to(latent_image.dtype)


def fix_empty_latent_channels(model, latent_image, downscale_ratio_spacial=None):
    """An empty latent gets the model's channels and scale, and any gets its axis of frames."""
    if latent_image.is_nested:
        return latent_image
    wanted = model.get_model_object("latent_format")
    if not latent_image.any():
        count, _, *frames, height, width = latent_image.shape
        ratio = wanted.spacial_downscale_ratio
        size = (round(s * (downscale_ratio_spacial or ratio) / ratio) for s in (height, width))
        latent_image = latent_image.new_zeros(count, wanted.latent_channels, *frames, *size)
    lacks_frames = wanted.latent_dimensions == 3 and latent_image.ndim == 4
    return latent_image[:, :, None] if lacks_frames else latent_image
