"""API prompts of stock Wan graphs on the tiny checkpoints."""

from support.graphs import Graph

KINDS = ("t2v", "i2v", "flf", "vace", "experts", "5b")


def wan_file(name):
    return f"wan-{name}.safetensors"


class WanGraph(Graph):
    """One kind of graph from its loaders to its frames. `steps` change each model behind its launcher."""

    def __init__(self, kind, launcher, keep, steps=(), loader=None, cfg=3.0):
        super().__init__()
        self.vae = self.VAELoader(vae_name=wan_file("2.2" if kind == "5b" else "2.1"))
        models = []
        for name in ("high", "low") if kind == "experts" else (kind,):
            self.model = loader(self) if loader else self.UNETLoader(unet_name=wan_file(name), weight_dtype="default")
            if launcher is not None:
                self.model = self.SplitreelLauncher(model=self.model, **launcher, **{} if models else {"vae": self.vae})
                self.vae = self.vae if models else self.model[1]
            for step in steps:
                self.model = step(self)
            models.append(self.ModelSamplingSD3(model=self.model, shift=5.0))
        positive, negative, latent = self._conditioning(kind)
        for number, model in enumerate(models):
            latent = self.KSamplerAdvanced(
                model=model,
                positive=positive,
                negative=negative,
                latent_image=latent,
                add_noise="disable" if number else "enable",
                return_with_leftover_noise="enable",
                start_at_step=2 * number,
                end_at_step=2 * number + 2,
                **{"noise_seed": 1, "steps": 2 * len(models), "cfg": cfg},
                **{"sampler_name": "euler", "scheduler": "simple"},
            )
        self.keep(latent, f"{keep} latent")
        self.keep(self.VAEDecode(samples=latent, vae=self.vae), keep)

    def _conditioning(self, kind):
        """3 frames of 5 x 7 tokens: no number of workers but 3 divides them, and none the 5 heads."""
        texts = {name: self.TestText(family="wan", seed=seed) for seed, name in enumerate(("positive", "negative"))}
        size = {"width": 112, "height": 80, "length": 9, "batch_size": 1}
        image, usual = self.make("support.in_server:noise_image", frames=1), texts | size | {"vae": self.vae}
        features = self.make("stock.wan_calls:image_features")
        if kind == "t2v":
            return *texts.values(), self.EmptyHunyuanLatentVideo(**size)
        if kind == "5b":
            size |= {"width": 224, "height": 160}
            return *texts.values(), self.Wan22ImageToVideoLatent(vae=self.vae, start_image=image, **size)
        if kind == "vace":
            control = self.make("support.in_server:noise_image", frames=9)
            node = self.WanVaceToVideo(**usual, strength=0.8, control_video=control, reference_image=image)
        elif kind == "flf":
            ends = {"clip_vision_start_image": features, "clip_vision_end_image": features}
            node = self.WanFirstLastFrameToVideo(**usual, start_image=image, end_image=image, **ends)
        else:
            node = self.WanImageToVideo(
                **usual, start_image=image, **{"clip_vision_output": features} if kind == "i2v" else {}
            )
        return node[0], node[1], node[2]


def assert_as_stock(server, kind, launcher, limit=1e-4, **options):
    """Returns the launcher's notices."""
    server.run(WanGraph(kind, None, "stock", **options).prompt)
    server.wait(prompt := server.queue(WanGraph(kind, launcher, "launched", **options).prompt))
    for part in ("", " latent"):
        errors = server.call("support.in_server:compare_kept", first=f"launched{part}", second=f"stock{part}")
        assert errors["absolute" if limit < 1e-2 else "relative"] <= limit
    return server.notices(prompt)
