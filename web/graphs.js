// Finding, placing and rewiring nodes in a graph or any of its subgraphs.

const GAP = 30;
const SEARCH_STEP = 20;

/**
 * Every node with the subgraph nodes around it, and with its id in a prompt: a path through those, such as "12:5".
 * One in a subgraph that is used twice comes twice.
 */
export function allNodes(graph, parents = []) {
  return graph.nodes.flatMap((node) => {
    const path = [...parents, node];
    const id = path.map((each) => each.id).join(":");
    return [{ id, node, parents }, ...(node.subgraph ? allNodes(node.subgraph, path) : [])];
  });
}

/** Replace a setting's `old` value where it is held: in the node's widget, a Primitive node or a subgraph's widget. */
export function replaceSetting({ node, parents }, name, old, value) {
  const own = node.inputs.find((input) => input.name === name);
  const outer = [...parents];
  let [holder, input, widget] = [node, own, node.widgets.find((each) => each.name === name)];
  widget.value = value;
  while (input?.link != null) {
    const link = holder.graph.getLink(input.link);
    if (link.originIsIoNode) {
      holder = outer.pop();
      input = holder.inputs[link.origin_slot];
      widget = holder.getWidgetFromSlot(input);
    } else {
      holder = holder.graph.getNodeById(link.origin_id);
      [input, widget] = holder.subgraph ? [] : [holder.inputs?.[0], holder.widgets?.[0]];
    }
  }
  // The value may be out of reach, as behind a Set and Get pair.
  if (widget?.value === old) widget.value = value;
  else if (widget?.value !== value) node.disconnectInput(node.inputs.indexOf(own));
}

export function linksFrom(node, slot) {
  return (node.outputs[slot].links ?? []).map((id) => node.graph.getLink(id)).filter(Boolean);
}

/** Send an output's `links` through `through`, by its `socket` and its output `throughSlot`. Reroute points stay. */
export function splice(source, slot, links, through, socket, throughSlot) {
  const { graph } = source;
  source.connect(slot, through, through.findInputSlot(socket));
  for (const link of links) {
    const { inputNode, subgraphOutput } = link.resolve(graph);
    if (subgraphOutput) subgraphOutput.connect(through.outputs[throughSlot], through, link.parentId);
    else through.connect(throughSlot, inputNode, link.target_slot, link.parentId);
  }
}

/** Put `node` in the free place that is nearest to the right of `beside`. No other node moves. */
export function placeBeside(node, beside) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  const { graph } = beside;
  const taken = [
    ...graph.nodes.filter((other) => other !== node).map(footprint),
    // Of a group around `beside`, only the title is in the way. Muting or moving any other must not take `node` along.
    ...graph.groups.map(({ pos, size }) => [...pos, size[0], holds(pos, size, beside.pos) ? title : size[1]]),
    ...[graph.inputNode, graph.outputNode].filter(Boolean).map(({ pos, size }) => [...pos, ...size]),
  ];
  const [width, height] = [node.size[0] + GAP, node.size[1] + GAP];
  const isFree = ([x, y]) =>
    taken.every(
      ([left, top, w, h]) =>
        x + width <= left || x - GAP >= left + w || y + height <= top || y - title - GAP >= top + h,
    );
  const [x, y] = [beside.pos[0] + beside.size[0] + GAP, beside.pos[1]];
  for (let radius = 0; ; radius += SEARCH_STEP) {
    const count = Math.max(1, Math.round((2 * Math.PI * radius) / SEARCH_STEP));
    const angles = Array.from({ length: count }, (_, index) => (2 * Math.PI * index) / count);
    const ring = angles.map((angle) => [x + radius * Math.cos(angle), y + radius * Math.sin(angle)].map(Math.round));
    const free = ring.find(isFree);
    if (free) {
      node.pos = free;
      return;
    }
  }
}

function holds([left, top], [width, height], [x, y]) {
  return x >= left && x < left + width && y >= top && y < top + height;
}

function footprint({ pos, size, flags }) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  return [pos[0], pos[1] - title, size[0], title + (flags.collapsed ? 0 : size[1])];
}
