// Shows at the foot of a node what it said when it last ran. ComfyUI's own progress text will not
// do: some versions save it into the workflow, and others remove it as soon as the run ends.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NAME = "patchpca_messages";
// In pixels. They only set aside room, and a text that needs more gets a scroll bar.
const LINE_HEIGHT = 15, LETTER_WIDTH = 7, MARGIN = 20;

function addWidget(node) {
  const element = document.createElement("div");
  element.style.cssText = `font: 12px/${LINE_HEIGHT}px sans-serif; color: var(--input-text);
    white-space: pre-wrap; overflow-wrap: anywhere; overflow-y: auto`;
  const rows = (line) => Math.ceil((line.length * LETTER_WIDTH) / (node.size[0] - MARGIN));
  const widget = node.addDOMWidget(NAME, NAME, element, {
    serialize: false, // keeps it out of the prompt
    getMinHeight: () =>
      element.textContent.split("\n").reduce((sum, line) => sum + LINE_HEIGHT * rows(line), MARGIN),
  });
  widget.serialize = false; // keeps it out of the saved workflow
  return widget;
}

function show(node, lines) {
  const widget = node?.widgets?.find(({ name }) => name === NAME);
  if (!widget && !lines.length) return;
  (widget ?? addWidget(node)).element.textContent = lines.join("\n");
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

app.registerExtension({
  name: "patchpca.messages",
  setup() {
    // A node that fails sends nothing, so its old messages go when it starts.
    api.addEventListener("executing", ({ detail: id }) => show(app.graph.getNodeById(id), []));
  },
  beforeRegisterNodeDef({ prototype }, { name }) {
    if (!name.startsWith("PatchPCA")) return;
    const { onExecuted } = prototype;
    prototype.onExecuted = function (output) {
      onExecuted?.call(this, output);
      show(this, output?.text ?? []);
    };
  },
});
