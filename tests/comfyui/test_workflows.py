"""The example workflows agree with the nodes, and the nodes describe themselves."""

import json
from itertools import combinations
from pathlib import Path

import pytest
from comfy_cases import declared_inputs
from PIL import Image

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
    "ImageAddNoise": ("image:IMAGE", [int, str, float], "IMAGE"),
    "ImageStitch": ("image1:IMAGE image2:IMAGE", [str, bool, int, str], "IMAGE"),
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


def wires(path):
    """Each link as the types of its two nodes and the name of the input."""
    workflow = json.loads(path.read_text("utf-8"))
    nodes = {node["id"]: node for node in workflow["nodes"]}
    return {
        (nodes[source]["type"], nodes[target]["type"], nodes[target]["inputs"][socket]["name"])
        for _, source, _, target, socket, _ in workflow["links"]
    }


def test_the_denoise_template_has_noise_to_remove_and_shows_before_and_after():
    assert wires(WORKFLOWS[0]) >= {
        ("ImageAddNoise", "PatchPCADenoise", "image"),
        ("ImageAddNoise", "ImageStitch", "image1"),
        ("PatchPCADenoise", "ImageStitch", "image2"),
        ("PatchPCADenoise", "SaveImage", "images"),
    }


def test_the_layout_template_aligns_previews_and_samples_the_best_seed():
    assert wires(WORKFLOWS[1]) >= {
        ("PatchPCASearchSeeds", "PatchPCAAlignNoise", "noise_seed"),
        ("PatchPCAAlignNoise", "PatchPCAPreviewSeed", "noise"),
        ("PatchPCAAlignNoise", "SamplerCustomAdvanced", "noise"),
    }


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_template_has_the_thumbnail_that_comfyui_asks_for(path):
    with Image.open(path.with_suffix(".jpg")) as thumbnail:
        assert thumbnail.format == "JPEG" and thumbnail.width == thumbnail.height


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_each_node_is_in_one_group_and_covers_no_other(path):
    def overlap(one, other):
        return all(
            one[i] < other[i] + other[i + 2] and other[i] < one[i] + one[i + 2] for i in (0, 1)
        )

    groups = [group["bounding"] for group in json.loads(path.read_text("utf-8"))["groups"]]
    boxes = [node["pos"] + node["size"] for node in nodes_of(path)]
    assert all(sum(overlap(box, group) for group in groups) == 1 for box in boxes)
    assert not any(overlap(*pair) for kind in (boxes, groups) for pair in combinations(kind, 2))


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
