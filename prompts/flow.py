"""Which loaders give a model, a VAE or a text encoder that belongs behind a launcher, and whether it passes one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import NamedTuple

from . import knowledge
from .clues import Clues
from .graph import Few, Graph, few
from .knowledge import LAUNCHER, Kind, class_of
from .reading import Link, Node, Prompt
from .signs import OTHER, PIPELINE, UNNAMED, Signs

_TYPES = {"model": ("MODEL", "SPLITREEL_PIPELINE", None), "vae": ("VAE", None)}


class Origin(NamedTuple):
    output: Link  # of a loader
    launcher: str | None  # the last one on the way


class Use(NamedTuple):
    """A sampler, a decoder or an encoder, with one of the loaders that may feed it."""

    user: str
    origin: Origin


class Flow(Graph):
    def __init__(self, prompt: Prompt, clues: Clues | None = None) -> None:
        super().__init__(prompt)
        self._clues = clues or Clues()
        self._family_of_file = cache(self._read_family_of_file)
        self._gives_own_type = cache(lambda node_id: knowledge.gives_own_type(prompt[node_id]))
        self.samplers, self.decoders = self._nodes(knowledge.is_sampler), self._nodes(knowledge.is_decoder)
        self.encoders = self._nodes(knowledge.is_encoder)
        self._text_nodes = self._nodes(lambda _, linked: knowledge.takes(linked, "clip"))
        self._behind = self.forwards("latent", {each: (each,) for each in self.samplers}, nearest=True)

        self.foreign: set[Link] = set()  # models of a family that the launcher splits, in types that it cannot take
        self.supported: dict[Kind, set[Link]] = {"model": self._supported_models()}  # loaders' outputs
        self.origins = {"model": self._trace("model")}  # by kind, then by node: a few of the loaders that feed it
        self.users: dict[Kind, list[str]] = {"model": [each for each in self.samplers if self._samples(each)]}

        fed_by_latents = self._feeding("latent")
        fed_by_conditioning = self._feeding("conditioning")
        self.encoders = [each for each in self.encoders if each in fed_by_latents or each in fed_by_conditioning]
        # Several image models use a video model's VAE, and their one frame would gain nothing.
        decoders = [each for each in self.decoders if not self._behind[each] or self._decodes_video(each)]
        self.users["vae"] = list(dict.fromkeys(decoders + self.encoders))
        self.users["clip"] = [each for each in self._text_nodes if each in fed_by_conditioning]
        self.supported["vae"] = self._supported_vaes()
        texts = self.loaders(self.users["clip"], "clip")
        self.supported["clip"] = {each for each in texts if knowledge.is_stock_text_loader(prompt[each[0]])}
        self.origins |= {"vae": self._trace("vae"), "clip": self._trace("clip")}

    def uses(self, kind: Kind) -> list[Use]:
        """Those that belong behind a launcher: a few for each user, and first those that pass none."""
        origins, supported = self.origins[kind], self.supported[kind]
        return [Use(user, each) for user in self.users[kind] for each in origins[user] if each.output in supported]

    def loaders(self, users: Collection[str], kind: Kind, past_launchers: bool = True) -> list[Link]:
        """Every loader's output from which `kind` reaches `users`."""
        on_the_way = {*users, *(source for source, _ in self.paths(users, kind, past_launchers))}
        on_the_way -= set(() if past_launchers else self.launchers)
        nodes = (each for each in self.prompt if each in on_the_way)
        return list(dict.fromkeys(link for each in nodes for link in self.loaded(each, kind)))

    def models_behind(self, node_id: str) -> Few[Origin]:
        """Of the samplers whose result this node may be given."""
        sources = self.carrying(node_id, "latent").values()
        samplers = few(sampler for source, _ in sources for sampler in self._behind[source])
        return few(origin for sampler in samplers for origin in self.origins["model"][sampler])

    def _nodes(self, test: Callable[[Node, Collection[str]], bool]) -> list[str]:
        return [node_id for node_id, node in self.prompt.items() if test(node, self.links[node_id])]

    def _samples(self, sampler: str) -> bool:
        return any(origin.output in self.supported["model"] for origin in self.origins["model"][sampler])

    def _decodes_video(self, decoder: str) -> bool:
        return any(origin.output in self.supported["model"] for origin in self.models_behind(decoder))

    def _feeding(self, kind: Kind) -> set[str]:
        """The nodes from which `kind` reaches a sampler of a supported model, but not through another sampler."""
        found, others = set(self.users["model"]), set(self.samplers) - set(self.users["model"])
        for node_id in reversed(self.order):
            if node_id in found and node_id not in others:
                found.update(source for source, _ in self.carrying(node_id, kind).values())
        return found - others

    def _trace(self, kind: Kind) -> dict[str, Few[Origin]]:
        origins: dict[str, Few[Origin]] = {}
        supported = self.supported[kind]

        def through(name: str, link: Link) -> Iterable[Origin]:
            source = link[0]
            if class_of(self.prompt[source]) == LAUNCHER:
                return (Origin(origin.output, source) for origin in origins[source])
            return [Origin(link, None)] if self.is_loader(name, source, kind) else origins[source]

        for node_id in self.order:
            found = [origin for name, link in self.carrying(node_id, kind).items() for origin in through(name, link)]
            origins[node_id] = few(sorted(found, key=lambda each: (each.output not in supported, bool(each.launcher))))
        return origins

    def _supported_models(self) -> set[Link]:
        """The surest sign decides: the file's header, the text encoder, the file's name, conditioning, the VAE."""
        prompt, samplers, found = self.prompt, self.samplers, set[Link]()

        def of_samplers(by_node: dict[str, Few[Signs]]) -> dict[Link, Few[Signs]]:
            return self.backwards("model", {each: by_node.get(each, ()) for each in samplers})

        texts = self._by_loaders(self._text_nodes, "clip", lambda each: knowledge.family_of_text_encoder(prompt[each]))
        text_encoders = of_samplers(self.forwards("conditioning", texts, nearest=True))
        marks = {each: _known(knowledge.family_of_conditioning(node)) for each, node in prompt.items()}
        conditioning = of_samplers(self.forwards("conditioning", marks))
        decoded: dict[str, Few[Signs]] = {}
        for decoder, signs in self._by_loaders(self.decoders, "vae", self._family_of_vae).items():
            decoded |= {sampler: few(decoded.get(sampler, ()) + signs) for sampler in self._behind[decoder]}
        vaes = of_samplers(decoded)
        stock_users = self.paths((each for each in samplers if knowledge.takes_conditioning(prompt[each])), "model")

        for output in self.loaders(samplers, "model"):
            in_header, by_name = self._family_of_file(output[0], "model")
            by_vae = _first(
                each for each in vaes[output] if not (each.vae_is_shared and OTHER in text_encoders[output])
            )
            family = in_header or _first(text_encoders[output]) or by_name or _first(conditioning[output]) or by_vae
            if family not in (None, OTHER):
                fits = self._fits(output, "model") and (output in stock_users or family in (PIPELINE, UNNAMED))
                (found if fits else self.foreign).add(output)
        return found

    def _supported_vaes(self) -> set[Link]:
        sampled = self.paths([*self.encoders, *filter(self._decodes_video, self.decoders)], "vae")
        found = set()
        for output in self.loaders(self.users["vae"], "vae"):
            family = self._family_of_vae(output[0])
            if self._fits(output, "vae") and (output in sampled if family is None else family is not OTHER):
                found.add(output)
        return found

    def _by_loaders(
        self, users: Iterable[str], kind: Kind, family_of: Callable[[str], Signs | None]
    ) -> dict[str, Few[Signs]]:
        """By user: the families of the loaders that feed it."""
        family_of = cache(family_of)
        marks = {
            each: few(family for loader, _ in self.loaded(each, kind) for family in _known(family_of(loader)))
            for each in self.prompt
        }
        reached = self.forwards(kind, marks)
        return {each: reached[each] for each in users}

    def _family_of_vae(self, loader: str) -> Signs | None:
        in_header, by_name = self._family_of_file(loader, "vae")
        return in_header or by_name

    def _read_family_of_file(self, loader: str, kind: Kind) -> tuple[Signs | None, Signs | None]:
        """By its header or the user's word, and by its name."""
        node = self.prompt[loader]
        if kind == "model" and loader in self._clues.loaders:
            return UNNAMED, None
        by_name = OTHER if kind == "vae" and not knowledge.is_video_vae(node) else knowledge.family_by_name(node)
        return self._clues.family_in_files(knowledge.file_paths(node), kind), by_name

    def _fits(self, output: Link, kind: Kind) -> bool:
        """Whether the launcher's socket takes that output."""
        stated = self._clues.output_type(class_of(self.prompt[output[0]]), output[1])
        return stated in _TYPES[kind] and not self._gives_own_type(output[0])


def _known(family: Signs | None) -> Few[Signs]:
    return (family,) if family else ()


def _first(signs: Iterable[Signs]) -> Signs | None:
    return next((family for family in signs if family is not OTHER), None)
