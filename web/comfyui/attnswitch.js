// Shows the text of AttnSwitch Report and AttnSwitch Benchmark on the node.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const PLACEHOLDERS = {
  AttnSwitchReport: "Run the workflow to see what attention cost, and what was saved.",
  AttnSwitchBenchmark: "Run the workflow to compare the backends.",
};
const SIZE = [900, 300];
const ENDINGS = { execution_error: "failed", execution_interrupted: "was cancelled" };
const views = new WeakMap();
const fresh = new Set(); // the texts that the current run has sent
const outdated = new Map(); // text -> the warning above it; kept by text, since a change of tab rebuilds the nodes

function show(node, text) {
  const view = node && views.get(node);
  if (!view || !text) return;
  view.dataset.text = text;
  view.value = (outdated.get(text) ?? "") + text;
}

const root = () => app.rootGraph ?? app.graph;
const allNodes = () => [root(), ...(root().subgraphs?.values() ?? [])].flatMap((graph) => graph.nodes);

// Outputs are keyed by "node", or by "subgraph:node".
function nodeAt(key) {
  const [id, subgraph] = key.split(":").reverse();
  return (subgraph ? root().subgraphs?.get(subgraph) : root())?.getNodeById(id);
}

api.addEventListener("execution_start", () => fresh.clear());
for (const [event, ending] of Object.entries(ENDINGS)) {
  api.addEventListener(event, () => {
    for (const node of allNodes()) {
      const text = views.get(node)?.dataset.text;
      if (!text || fresh.has(text)) continue;
      outdated.set(text, `OLD REPORT: the latest run ${ending}. This is from an earlier one.\n\n`);
      show(node, text);
    }
  });
}

app.registerExtension({
  name: "attnswitch.report",

  nodeCreated(node) {
    const placeholder = PLACEHOLDERS[node.comfyClass];
    if (!placeholder) return;
    const view = document.createElement("textarea");
    Object.assign(view, { readOnly: true, wrap: "off", placeholder, spellcheck: false });
    view.className = "comfy-multiline-input attnswitch-report";
    view.setAttribute("aria-label", node.title);
    Object.assign(view.style, { font: "12px/1.4 ui-monospace, Consolas, monospace", padding: "8px", overflow: "auto" });
    views.set(node, view);

    // Never saved or sent: a report from another machine would be stale, and would defeat ComfyUI's cache.
    const widget = node.addDOMWidget("text", "attnswitch_report", view, { serialize: false, getMinHeight: () => 120 });
    widget.serialize = false;
    node.setSize([SIZE[0], node.computeSize()[1] + SIZE[1] - 120]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      const text = output?.text?.join("\n");
      fresh.add(text);
      outdated.delete(text);
      show(this, text);
    };
  },

  // Switching back to a workflow's tab rebuilds its nodes, and restores their outputs this way.
  onNodeOutputsUpdated(outputs) {
    for (const [key, output] of Object.entries(outputs)) show(nodeAt(key), output?.text?.join?.("\n"));
  },
});
