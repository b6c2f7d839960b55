"""The example workflows agree with the nodes, and the nodes describe themselves."""

import json
from pathlib import Path

import pytest
from comfy_cases import declared_inputs

from patchpca.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

ROOT = Path(__file__).parents[2]
WORKFLOWS = sorted((ROOT / "example_workflows").glob("*.json"))

# ComfyUI's own nodes: their sockets, the types of their widgets' values, and their outputs.
CORE = {
    "BasicScheduler": ("model:MODEL", [str, int, float], "SIGMAS"),
    "CFGGuider": ("model:MODEL positive:CONDITIONING negative:CONDITIONING", [float], "GUIDER"),
    "CLIPTextEncode": ("clip:CLIP", [str], "CONDITIONING"),
    "CheckpointLoaderSimple": ("", [str], "MODEL CLIP VAE"),
    "EmptyLatentImage": ("", [int, int, int], "LATENT"),
    "KSamplerSelect": ("", [str], "SAMPLER"),
    "LoadImage": ("", [str, str], "IMAGE MASK"),  # the second is its upload button
    "Note": ("", [str], ""),
    "PreviewImage": ("images:IMAGE", [], ""),
    "SamplerCustomAdvanced": (
        "noise:NOISE guider:GUIDER sampler:SAMPLER sigmas:SIGMAS latent_image:LATENT",
        [],
        "LATENT LATENT",
    ),
    "SaveImage": ("images:IMAGE", [str], ""),
    "VAEDecode": ("samples:LATENT vae:VAE", [], "IMAGE"),
}
WIDGETS = {"INT": int, "FLOAT": float, "STRING": str, "BOOLEAN": bool}


def is_a(value, kind):
    return type(value) is kind or (kind is float and type(value) is int)


def nodes_of(path):
    return json.loads(path.read_text("utf-8"))["nodes"]


def check_core(node):
    sockets, widgets, outputs = CORE[node["type"]]
    assert [f"{one['name']}:{one['type']}" for one in node["inputs"]] == sockets.split()
    assert all(one["link"] for one in node["inputs"])
    assert all(is_a(*pair) for pair in zip(node["widgets_values"], widgets, strict=True))
    assert [one["type"] for one in node["outputs"]] == outputs.split()


def check_ours(node):
    ours = NODE_CLASS_MAPPINGS[node["type"]]
    values, given = iter(node["widgets_values"]), {one["name"]: one for one in node["inputs"]}
    assert given.keys() <= declared_inputs(ours).keys()
    for name, (kind, options) in declared_inputs(ours).items():
        if isinstance(kind, list):
            assert next(values) in kind
        elif kind in WIDGETS:
            # A widget keeps its value when a link takes its place.
            assert is_a(value := next(values), WIDGETS[kind])
            assert value == options["default"]
            assert name not in given or given[name]["widget"] == {"name": name}
            if options.get("control_after_generate") or name in ("seed", "noise_seed"):
                assert next(values) in ("fixed", "increment", "decrement", "randomize")
        else:
            assert given[name]["type"] == kind
            assert given[name]["link"] or name not in ours.INPUT_TYPES()["required"]
    assert not list(values)
    names = getattr(ours, "RETURN_NAMES", ours.RETURN_TYPES)
    outputs = [(one["name"], one["type"]) for one in node["outputs"]]
    assert outputs == list(zip(names, ours.RETURN_TYPES, strict=True))


def test_there_is_a_workflow_for_each_use():
    denoising, layout = ({node["type"] for node in nodes_of(path)} for path in WORKFLOWS)
    assert "PatchPCADenoise" in denoising and "PatchPCAAlignNoise" in layout


def test_a_references_alpha_does_not_mask_the_steering():
    """Load Image makes a black mask of an opaque PNG's alpha, and that would steer nothing."""
    (align,) = (node for node in nodes_of(WORKFLOWS[1]) if node["type"] == "PatchPCAAlignNoise")
    assert [one["link"] for one in align["inputs"] if one["name"] == "mask"] == [None]


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_nodes_have_their_real_inputs_widgets_and_outputs(path):
    for node in nodes_of(path):
        (check_core if node["type"] in CORE else check_ours)(node)


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_links_join_sockets_of_one_type(path):
    workflow = json.loads(path.read_text("utf-8"))
    nodes = {node["id"]: node for node in workflow["nodes"]}
    for link, source, output, target, socket, kind in workflow["links"]:
        start, end = nodes[source]["outputs"][output], nodes[target]["inputs"][socket]
        assert link in start["links"] and link == end["link"]
        assert kind == start["type"] and kind in end["type"].split(",")
    links = [link for link, *_ in workflow["links"]]
    ends = [one["link"] for node in nodes.values() for one in node["inputs"]]
    assert links == sorted(filter(None, ends))
    assert (workflow["last_node_id"], workflow["last_link_id"]) == (max(nodes), max(links))


@pytest.mark.parametrize("key", NODE_CLASS_MAPPINGS)
def test_a_node_is_described_in_the_browser_and_in_the_manual(key):
    node, manual = NODE_CLASS_MAPPINGS[key], (ROOT / "docs/comfyui.md").read_text("utf-8")
    assert (
        node.DESCRIPTION and NODE_DISPLAY_NAME_MAPPINGS[key].removesuffix(" (patchpca)") in manual
    )
    assert len(getattr(node, "OUTPUT_TOOLTIPS", ())) == len(node.RETURN_TYPES)
    for name, (_, options) in declared_inputs(node).items():
        assert options["tooltip"] and f"`{name}`" in manual
