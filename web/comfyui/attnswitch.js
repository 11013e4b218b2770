// Shows the text of AttnSwitch Report and AttnSwitch Benchmark on the node, with the heat map under it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const PLACEHOLDERS = {
  AttnSwitchReport: "Run the workflow to see what attention cost, and what was saved.",
  AttnSwitchBenchmark: "Run the workflow to compare the settings.",
};
const [WIDTH, HEIGHT, TEXT_HEIGHT] = [900, 560, 220];
const ENDINGS = {
  execution_error: "the latest run failed",
  execution_interrupted: "the latest run was cancelled",
  execution_success: "this node was left out of the latest run",
};
const views = new WeakMap();
const workflows = new Map(); // prompt id -> the tab's workflow that it was queued from
// These go by a report's text, since a change of tab rebuilds the nodes.
const prompts = new Map(); // the prompt that sent it last
const warnings = new Map(); // what stands above it

function show(node, output) {
  const [view, text] = [node && views.get(node), output?.text?.join?.("\n")];
  if (!view || !text) return;
  view.output = output;
  view.text.value = (warnings.get(text) ?? "") + text;
  const [map] = output.heat_map ?? [];
  view.map.style.display = map ? "block" : "none";
  if (map) view.map.src = api.apiURL(`/view?${new URLSearchParams(map)}`);
}

const root = () => app.rootGraph ?? app.graph;
const allNodes = () => [root(), ...(root().subgraphs?.values() ?? [])].flatMap((graph) => graph.nodes);
const redraw = () => allNodes().forEach((node) => show(node, views.get(node)?.output));

// Outputs are keyed by "node", or by "subgraph:node".
function nodeAt(key) {
  const [id, subgraph] = key.split(":").reverse();
  return (subgraph ? root().subgraphs?.get(subgraph) : root())?.getNodeById(id);
}

const queuePrompt = api.queuePrompt;
let answered; // settles once every prompt sent so far has its id
api.queuePrompt = function (...args) {
  const workflow = app.extensionManager?.workflow?.activeWorkflow;
  const reply = queuePrompt.apply(this, args);
  const noted = Promise.resolve(reply).then((sent) => workflows.set(sent?.prompt_id, workflow));
  answered = Promise.allSettled([answered, noted]).then(() => {});
  return reply;
};

api.addEventListener("executed", ({ detail }) => {
  const text = detail.output?.text?.join?.("\n");
  prompts.set(text, detail.prompt_id);
  warnings.delete(text);
  redraw();
});
for (const [event, ending] of Object.entries(ENDINGS)) {
  api.addEventListener(event, async ({ detail: { prompt_id: ended } }) => {
    const earlier = [...prompts].filter(([, sender]) => sender !== ended);
    await answered; // a short run can end before the page has read the reply that names it
    for (const [text, sender] of earlier) {
      if (prompts.get(text) === sender && workflows.has(ended) && workflows.get(sender) === workflows.get(ended))
        warnings.set(text, `OLD REPORT: ${ending}. This is from an earlier one.\n\n`);
    }
    redraw();
  });
}

app.registerExtension({
  name: "attnswitch.report",

  nodeCreated(node) {
    const placeholder = PLACEHOLDERS[node.comfyClass];
    if (!placeholder) return;
    const [box, text, map] = ["div", "textarea", "img"].map((tag) => document.createElement(tag));
    Object.assign(text, { readOnly: true, wrap: "off", placeholder, spellcheck: false });
    text.className = "comfy-multiline-input attnswitch-report";
    text.setAttribute("aria-label", node.title);
    text.style.cssText = `flex: 1; min-height: ${TEXT_HEIGHT}px; font: 12px/1.4 ui-monospace, Consolas, monospace; padding: 8px; overflow: auto`;
    Object.assign(map, { className: "attnswitch-heat-map", alt: "What ran in each layer and step" });
    map.style.cssText = "display: none; flex: none; width: 100%; max-height: 55%; object-fit: contain; background: #1e1f24";
    box.style.cssText = "display: flex; flex-direction: column; gap: 4px; height: 100%";
    box.append(text, map);
    views.set(node, { text, map });

    // Never saved or sent: a report from another machine would be stale, and would defeat ComfyUI's cache.
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => TEXT_HEIGHT };
    const widget = node.addDOMWidget("text", "attnswitch_report", box, options);
    widget.serialize = false;
    node.setSize([WIDTH, node.computeSize()[1] + HEIGHT - TEXT_HEIGHT]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      show(this, output);
    };
  },

  // Switching back to a workflow's tab rebuilds its nodes, and restores their outputs this way.
  onNodeOutputsUpdated(outputs) {
    for (const [key, output] of Object.entries(outputs)) show(nodeAt(key), output);
  },
});
