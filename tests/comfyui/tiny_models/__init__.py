"""ComfyUI nodes that make its own models, tiny and with random weights, and that record a result."""

import sys

import comfy.ldm.models.autoencoder
import comfy.ldm.wan.vae
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch

UNET = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "channel_mult": [1, 2],
    "num_res_blocks": [1, 1], "transformer_depth": [1, 1], "transformer_depth_middle": 1,
    "transformer_depth_output": [1, 1, 1, 1], "context_dim": 32, "use_spatial_transformer": True,
    "use_linear_in_transformer": False, "legacy": False, "adm_in_channels": None,
}  # fmt: skip
FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 32,
    "hidden_size": 64, "mlp_ratio": 2.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1,
    "axes_dim": [8, 12, 12], "theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": False,
    "txt_ids_dims": [],
}  # fmt: skip
WAN = {
    "image_model": "wan2.1", "model_type": "t2v", "patch_size": (1, 2, 2), "in_dim": 16, "out_dim": 16,
    "dim": 96, "ffn_dim": 96, "freq_dim": 32, "text_dim": 32, "num_heads": 2, "num_layers": 2,
}  # fmt: skip
KINDS = {
    "unet": ("SD15", UNET, (4,)),
    "flux": ("FluxSchnell", FLUX, (16,)),
    "wan": ("WAN21_T2V", WAN, (16, 2)),
}


def randomize(module):
    for name, weight in module.named_parameters():
        gain = float(weight.squeeze().ndim == 1 and not name.endswith("bias"))
        weight.data = gain + torch.randn(weight.shape) * (
            0.05 if gain else max(weight[0].numel(), 64) ** -0.5
        )
    return module


def tiny_model(kind, **_options):
    torch.manual_seed(0)
    name, sizes, _ = KINDS[kind]
    config = getattr(comfy.supported_models, name)(sizes)
    config.set_inference_dtype(torch.float32, None)
    model, cpu = config.get_model({}), torch.device("cpu")
    randomize(model.diffusion_model)
    patcher = comfy.model_patcher.ModelPatcher(model, cpu, cpu)
    # Training loads a copy of its own.
    patcher.cached_patcher_init = tiny_model, (kind,)
    return patcher


def tiny_vae(kind, channels):
    if kind == "wan":
        sizes = {"dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
        return comfy.sd.VAE(randomize(comfy.ldm.wan.vae.WanVAE(dim=8, z_dim=16, **sizes)).state_dict())
    sizes = {"double_z": True, "z_channels": channels, "resolution": 64, "in_channels": 3, "out_ch": 3}
    sizes |= {"ch": 32, "ch_mult": [1, 1, 2, 16], "num_res_blocks": 1, "attn_resolutions": []}
    params = {"embed_dim": channels, "ddconfig": sizes}
    weights = randomize(comfy.ldm.models.autoencoder.AutoencoderKL(**params)).state_dict()
    return comfy.sd.VAE(weights, config={"params": params})


class TinyModels:
    RETURN_TYPES = ("MODEL", "VAE", "CONDITIONING", "LATENT")
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"kind": (list(KINDS),)}}

    def make(self, kind):
        model, channels = tiny_model(kind), KINDS[kind][2]
        prompt = [[torch.randn(1, 7, 32), {"pooled_output": torch.randn(1, 32)}]]
        return model, tiny_vae(kind, channels[0]), prompt, {"samples": torch.randn(1, *channels, 4, 6)}


class Record:
    RETURN_TYPES = ()
    FUNCTION = "record"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"result": ("*",), "path": ("STRING",)}}

    def record(self, result, path):
        """Saves an image or a LoRA, with the number of calls that attnd has served so far."""
        served = sum(sys.modules["attnd"].calls_served().values()) if "attnd" in sys.modules else 0
        if isinstance(result, dict):
            # These start at zero, so they hold nothing but gradients.
            result = torch.cat([x.flatten() for name, x in sorted(result.items()) if "lora_down" in name])
        result.detach().float().numpy().tofile(path)
        return {"ui": {"served": [served]}}


NODE_CLASS_MAPPINGS = {"TinyModels": TinyModels, "Record": Record}
