// Shows the text of AttnSwitch Report and AttnSwitch Benchmark on the node.
import { app } from "../../scripts/app.js";

const PLACEHOLDERS = {
  AttnSwitchReport: "Run the workflow to see which kernels ran.",
  AttnSwitchBenchmark: "Run the workflow to compare the backends.",
};
const SIZE = [760, 300];
const views = new WeakMap();

function show(node, output) {
  const view = node && views.get(node);
  if (view && output?.text) view.value = output.text.join("\n");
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
      show(this, output);
    };
  },

  // Switching back to a workflow's tab rebuilds its nodes, and restores their outputs this way.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) show(app.graph.getNodeById(id), output);
  },
});
