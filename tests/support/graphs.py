"""API prompts of stock LTX graphs on the tiny checkpoints."""

import json

from support.ltx_files import file_name
from support.processes import wait_until


class Node:
    """`node[1]` links to its second output; the node itself stands for its first."""

    def __init__(self, id):
        self.id = id

    def __getitem__(self, output):
        return [self.id, output]


class Graph:
    """`graph.SomeNode(input=...)` adds a node."""

    def __init__(self):
        self.prompt = {}

    def __getattr__(self, class_type):
        def add(**inputs):
            node = Node(str(len(self.prompt) + 1))
            links = {name: value[0] if isinstance(value, Node) else value for name, value in inputs.items()}
            self.prompt[node.id] = {"class_type": class_type, "inputs": links}
            return node

        return add

    def make(self, function, a=None, **arguments):
        """A node whose output is that of a function of the tests."""
        return self.TestMake(function=function, arguments=json.dumps(arguments), **({"a": a} if a else {}))

    def keep(self, value, name):
        """Leave `value` in the server, for `error`."""
        self.TestCall(function="support.in_server:keep", arguments=json.dumps({"name": name}), a=value)


class LtxGraph(Graph):
    """The loaders, the launcher unless `launcher` is None, and conditioning.

    Without `connect`, the text skips LTX-2.3's and 2.5's connectors, which take most of a tiny graph's time.
    """

    def __init__(self, name, launcher=None, before=None, connect=True):
        super().__init__()
        self.family = name.partition("-")[0]
        if self.family == "2.5":
            self.model = self.UNETLoader(unet_name=file_name(name), weight_dtype="default")
            self.vae, self.audio_vae = (self.VAELoader(vae_name=file_name(f"2.5-{k}-vae")) for k in ("video", "audio"))
        else:
            self.model = self.CheckpointLoaderSimple(ckpt_name=file_name(name))
            self.vae = self.model[2]
            self.audio_vae = None if name == "video" else self.LTXVAudioVAELoader(ckpt_name=file_name(name))
        if before:
            self.model = before(self)
        if launcher is not None:
            self.model = self.SplitreelLauncher(model=self.model, vae=self.vae, **launcher)
            self.vae = self.model[1]
        texts = [self.TestText(family=self.family, seed=seed, connect=connect) for seed in (1, 2)]
        self.positive = self.LTXVConditioning(positive=texts[0], negative=texts[1], frame_rate=24.0)
        self.negative = self.positive[1]

    def lora(self, strength=1.0):
        return self.LoraLoaderModelOnly(model=self.model, lora_name=file_name("lora"), strength_model=strength)

    def image(self, frames=1):
        return self.make("support.in_server:noise_image", frames=frames)

    def empty(self, width=96, height=64, frames=17):
        self.frames = frames
        return self.EmptyLTXVLatentVideo(width=width, height=height, length=frames, batch_size=1)

    def sample(self, video, audio=None, seed=0, steps=2, cfg=3.0, sampler="euler", start=1.0):
        """The video latent and the audio latent, which is None for LTX-Video."""
        if self.audio_vae:
            audio = audio or self.LTXVEmptyLatentAudio(
                frames_number=self.frames, frame_rate=24, batch_size=1, audio_vae=self.audio_vae
            )
        result = self.SamplerCustomAdvanced(
            noise=self.RandomNoise(noise_seed=seed),
            guider=self.CFGGuider(model=self.model, positive=self.positive, negative=self.negative, cfg=cfg),
            sampler=self.KSamplerSelect(sampler_name=sampler),
            sigmas=self.ManualSigmas(sigmas=",".join(f"{start * (1 - n / steps):.6f}" for n in range(steps + 1))),
            latent_image=self.LTXVConcatAVLatent(video_latent=video, audio_latent=audio) if audio else video,
        )
        if not audio:
            return result, None
        parts = self.LTXVSeparateAVLatent(av_latent=result)
        return parts[0], parts[1]

    def decode(self, video):
        return self.VAEDecode(samples=video, vae=self.vae)

    def save(self, video, audio, name):
        """Decode and save a video, and keep its frames and sound under `name`."""
        frames = self.decode(video)
        sound = {"audio": self.LTXVAudioVAEDecode(samples=audio, audio_vae=self.audio_vae)} if audio else {}
        self.keep(frames, name)
        if audio:
            self.keep(sound["audio"], f"{name} sound")
        movie = self.CreateVideo(images=frames, fps=24.0, **sound)
        return self.SaveVideo(video=movie, filename_prefix="video/test", format="auto", codec="auto")


def text_to_latent(launcher, keep, name="2.5", size=(), **options):
    graph = LtxGraph(name, launcher)
    graph.keep(graph.sample(graph.empty(*size), **options)[0], keep)
    return graph.prompt


def error(comfy, first, second):
    """The largest difference between two kept values."""
    return comfy.call("support.in_server:compare_kept", first=first, second=second)["absolute"]


def assert_next_prompt_is_right(comfy, launcher):
    seed = comfy.fresh_seed()
    comfy.run(text_to_latent(None, "stock", seed=seed))
    comfy.run(text_to_latent(launcher, "launched", seed=seed))
    assert error(comfy, "launched", "stock") <= 1e-4


def start_sampling(comfy, launcher, size=(256, 256, 17), calls=4, name="2.5"):
    """Queue a prompt that would run for minutes, and return its id and the pool's status once it is under way."""
    target = comfy.pool(launcher["devices"])["calls"] + calls
    prompt = comfy.queue(
        text_to_latent(launcher, "never", name, size=size, seed=comfy.fresh_seed(), steps=5000, cfg=1.0)
    )
    wait_until(lambda: comfy.pool(launcher["devices"])["calls"] >= target, 180, "sampling starts")
    return prompt, comfy.pool(launcher["devices"])
