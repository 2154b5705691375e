// Where a graph needs launchers. This reads the prompt, in which subgraphs, reroutes and bypassed nodes are resolved.

export const LAUNCHER = "SplitreelLauncher";

// Workers can load again only what these loaded.
const MODEL_LOADERS = ["CheckpointLoaderSimple", "UNETLoader", "SplitreelLoadPipeline"];
const VAE_LOADERS = ["CheckpointLoaderSimple", "VAELoader"];
const MODEL_TYPES = ["MODEL", "GUIDER", "SPLITREEL_PIPELINE"];
const ANY_TYPES = ["*", "COMFY_MATCHTYPE_V3"]; // switches

/**
 * `launches` has a { model, vaes } for each LTX model that lacks a launcher, as [node id, output slot]; `vaes` are the
 * VAEs that decode its video. `foreign` has the ids of LTX models' loaders that workers cannot run.
 * `outputsOf(classType)` lists a node's output types.
 */
export function planLaunchers(prompt, outputsOf) {
  const classOf = (id) => prompt[id].class_type ?? "";
  const typeOf = ([id, slot]) => outputsOf(classOf(id))[slot];
  const linksInto = (id, types) =>
    Object.values(prompt[id].inputs).filter((value) => Array.isArray(value) && types.includes(typeOf(value)));

  /** The links upstream of a node that carry one of `types`, as far as the nodes for which `isEnd` holds. */
  function upstream(id, types, isEnd = () => false, found = new Map()) {
    for (const link of linksInto(id, [...types, ...ANY_TYPES])) {
      if (found.has(String(link))) continue;
      found.set(String(link), link);
      if (!isEnd(link[0])) upstream(link[0], types, isEnd, found);
    }
    return [...found.values()];
  }

  /** The outputs at which a node's inputs of these types begin: a loader's or a launcher's. */
  function sources(id, types) {
    const isSource = (id) => classOf(id) === LAUNCHER || !linksInto(id, [...types, ...ANY_TYPES]).length;
    const fits = (link) => types.includes(typeOf(link)) || classOf(link[0]) === LAUNCHER;
    return upstream(id, types, isSource).filter((link) => isSource(link[0]) && fits(link));
  }

  const modelsOf = (id) => sources(id, MODEL_TYPES);
  const ids = Object.keys(prompt);

  // A fine-tune may have any name, so the conditioning that it is sampled with counts as well.
  function isLtx(user, [loader]) {
    if (classOf(loader) === "SplitreelLoadPipeline") return true;
    const names = Object.entries(prompt[loader].inputs).filter(([input]) => /^(ckpt|unet|model)_name$/.test(input));
    if (names.some(([, name]) => /^ltx|[^a-z]ltx/i.test(String(name)))) return true;
    return upstream(user, ["CONDITIONING"]).some(([id]) => classOf(id).startsWith("LTXV"));
  }

  const launches = new Map();
  const foreign = new Set();
  for (const user of ids.filter((id) => classOf(id) !== LAUNCHER)) {
    for (const model of modelsOf(user)) {
      const [loader] = model;
      if (classOf(loader) === LAUNCHER || !isLtx(user, model)) continue;
      if (MODEL_LOADERS.includes(classOf(loader))) launches.set(loader, { model, vaes: [] });
      else foreign.add(loader);
    }
  }
  for (const launcher of ids.filter((id) => classOf(id) === LAUNCHER)) {
    for (const [loader] of modelsOf(launcher)) launches.delete(loader);
  }

  // A video VAE is known by its use: it turns this model's latents into images. An audio VAE never does.
  const isSampler = (id) => modelsOf(id).length > 0;
  const isDecoder = (id) => outputsOf(classOf(id)).includes("IMAGE") && linksInto(id, ["LATENT", ...ANY_TYPES]).length;
  for (const decoder of ids.filter(isDecoder)) {
    const vaes = sources(decoder, ["VAE"]).filter(([id]) => VAE_LOADERS.includes(classOf(id)));
    for (const [sampler] of upstream(decoder, ["LATENT"], isSampler)) {
      for (const [loader] of modelsOf(sampler)) launches.get(loader)?.vaes.push(...vaes);
    }
  }
  return { launches: [...launches.values()], foreign: [...foreign] };
}
