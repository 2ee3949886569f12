"""The encoders that can be used by name. To add one, add a record."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

DEFAULT_ENCODER = "pathembed-small"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_HALVES = (0.5, 0.5, 0.5)
AVERAGE = "average"
CLASS_TOKEN = "class token"
CLASS_AND_MEAN = "class token and patch mean"
LAYER3 = "average of layer3"
PROJECTION = "projected class token"
TEXTURE = "texture of block4_conv3"


@dataclass(frozen=True)
class Blueprint:
    """How to build a network and pool its output.

    `options` are timm's arguments for `architecture`, or transformers' whole configuration.
    """

    architecture: str
    pooling: str
    options: Mapping[str, Any] = field(default_factory=dict)
    library: Literal["timm", "transformers"] = "timm"


@dataclass(frozen=True, kw_only=True)
class BuiltIn:
    """An encoder whose preprocessing and pooling are pinned here, whatever the hub says later.

    A transformers `blueprint` has no options here: they are read from the weights' folder.
    """

    name: str
    blueprint: Blueprint
    dim: int
    licence: str
    hub_id: str | None = None
    revision: str | None = None
    hub_kind: Literal["model", "space"] = "model"
    weights_file: str | None = None
    """The name that its authors gave the file, if not the usual one of timm or transformers."""
    download: str | None = None
    """Where to get weights that are not on the hub."""
    gated: bool = False
    input_px: int = 224
    tile_px: int | None = None
    """The side of a new collection's tiles, if they are shrunk to `input_px`."""
    mix_file: Path | None = None
    """A fitted mix of its layers, which takes the place of its pooling."""
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def access(self) -> str:
        return "gated" if self.gated else "open" if self.hub_id else "file"

    @property
    def origin(self) -> str:
        return self.hub_id or self.download or ""


def _transformers(model_type: str, pooling: str = CLASS_TOKEN) -> Blueprint:
    return Blueprint(model_type, pooling, library="transformers")


def _vit(architecture: str, pooling: str = CLASS_TOKEN, **options: Any) -> Blueprint:
    return Blueprint(architecture, pooling, {"img_size": 224, "init_values": 1e-5, **options})


def _plain_vit(size: str, patch_px: int) -> Blueprint:
    """A ViT without LayerScale, as in the first DINO."""
    return Blueprint(f"vit_{size}_patch{patch_px}_224", CLASS_TOKEN, {"img_size": 224})


def _lunit(name: str, blueprint: Blueprint, dim: int, stem: str) -> BuiltIn:
    return BuiltIn(
        name=f"lunit-{name}",
        blueprint=blueprint,
        dim=dim,
        licence="non-commercial",
        weights_file=f"{stem}_ep200.torch",
        download=f"{stem}_ep200.torch, released by lunit-io/benchmark-ssl-pathology on GitHub",
        mean=(0.70322989, 0.53606487, 0.66096631),
        std=(0.21716536, 0.26081574, 0.20723464),
    )


def _kaiko(name: str, blueprint: Blueprint, dim: int) -> BuiltIn:
    return BuiltIn(
        name=f"kaiko-{name}",
        blueprint=blueprint,
        dim=dim,
        licence="non-commercial",
        weights_file=f"{name}.pth",
        download=f"{name}.pth, released by kaiko-ai/towards_large_pathology_fms on GitHub",
        mean=_HALVES,
        std=_HALVES,
    )


def _bioptimus(name: str, blueprint: Blueprint, dim: int, licence: str) -> BuiltIn:
    return BuiltIn(
        name=name.lower(),
        blueprint=blueprint,
        dim=dim,
        licence=licence,
        hub_id=f"bioptimus/{name}",
        gated=True,
        mean=(0.707223, 0.578729, 0.703617),
        std=(0.211883, 0.230117, 0.177517),
    )


def _hibou(size: str, dim: int) -> BuiltIn:
    return BuiltIn(
        name=f"hibou-{size.lower()}",
        blueprint=_transformers("dinov2_with_registers"),
        dim=dim,
        licence="apache-2.0",
        hub_id=f"histai/hibou-{size}",
        gated=True,
        mean=(0.7068, 0.5755, 0.7220),
        std=(0.1950, 0.2316, 0.1816),
    )


def _virchow(name: str, licence: str, registers: int) -> BuiltIn:
    options = {"mlp_ratio": 5.3375, "reg_tokens": registers, **_SWIGLU}
    return BuiltIn(
        name=name.lower(),
        blueprint=_vit("vit_huge_patch14_224", CLASS_AND_MEAN, **options),
        dim=2560,
        licence=licence,
        hub_id=f"paige-ai/{name}",
        gated=True,
    )


def _dinov2(size: str, dim: int) -> BuiltIn:
    return BuiltIn(
        name=f"dinov2-{size}",
        blueprint=_transformers("dinov2"),
        dim=dim,
        licence="apache-2.0",
        hub_id=f"facebook/dinov2-{size}",
    )


_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_GIANT = _vit("vit_giant_patch14_reg4_dinov2")
_RESNET50 = BuiltIn(
    name="resnet50",
    blueprint=Blueprint("resnet50", AVERAGE),
    dim=2048,
    licence="apache-2.0",
    hub_id="timm/resnet50.a1_in1k",
    revision="767268603ca0cb0bfe326fa87277f19c419566ef",
)
_DINOV2_SMALL = replace(_dinov2("small", 384), revision="ed25f3a31f01632728cabb09d1542f84ab7b0056")

BUILT_INS = (
    # Collections are made again from this name, so another mix would need another name.
    replace(
        _DINOV2_SMALL,
        name=DEFAULT_ENCODER,
        input_px=168,
        tile_px=224,
        mix_file=Path(__file__).with_name("pathembed-small.safetensors"),
    ),
    _DINOV2_SMALL,
    _dinov2("base", 768),
    _dinov2("large", 1024),
    replace(_dinov2("large", 1024), name="dinov2-large-252", input_px=252),
    BuiltIn(
        name="resnet18",
        blueprint=Blueprint("resnet18", AVERAGE),
        dim=512,
        licence="apache-2.0",
        hub_id="timm/resnet18.a1_in1k",
        revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
    ),
    _RESNET50,
    replace(_RESNET50, name="resnet50-layer3", blueprint=Blueprint("resnet50", LAYER3), dim=1024),
    BuiltIn(
        name="resnet50-clam",
        blueprint=Blueprint("resnet50", LAYER3),
        dim=1024,
        licence="bsd-3-clause",
        hub_id="timm/resnet50.tv_in1k",
        revision="78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    ),
    BuiltIn(
        name="vgg16",
        blueprint=Blueprint("vgg16", TEXTURE),
        dim=1024,
        licence="bsd-3-clause",
        hub_id="timm/vgg16.tv_in1k",
        input_px=256,
    ),
    BuiltIn(
        name="phikon",
        blueprint=_transformers("vit"),
        dim=768,
        licence="non-commercial",
        hub_id="owkin/phikon",
    ),
    BuiltIn(
        name="phikon-v2",
        blueprint=_transformers("dinov2"),
        dim=1024,
        licence="non-commercial",
        hub_id="owkin/phikon-v2",
    ),
    *(_lunit(ssl, _RESNET50.blueprint, 2048, f"{ssl}_rn50") for ssl in ("bt", "mocov2", "swav")),
    _lunit("vits16", _plain_vit("small", 16), 384, "dino_vit_small_patch16"),
    _lunit("vits8", _plain_vit("small", 8), 384, "dino_vit_small_patch8"),
    _kaiko("vits16", _plain_vit("small", 16), 384),
    _kaiko("vits8", _plain_vit("small", 8), 384),
    _kaiko("vitb16", _plain_vit("base", 16), 768),
    _kaiko("vitb8", _plain_vit("base", 8), 768),
    # Its file has positions for 518 px, which its authors interpolate to 224.
    _kaiko("vitl14", _vit("vit_large_patch14_reg4_dinov2", img_size=518), 1024),
    BuiltIn(
        name="pathdino",
        blueprint=Blueprint("vit_small_patch16_224", CLASS_TOKEN, {"img_size": 512, "depth": 5}),
        dim=384,
        licence="non-commercial",
        hub_id="Saghir/PathDino",
        hub_kind="space",
        weights_file="PathDino512.pth",
        input_px=512,
    ),
    BuiltIn(
        name="ciga",
        blueprint=Blueprint("resnet18", AVERAGE),
        dim=512,
        licence="mit",
        download="the pytorchnative release of ozanciga/self-supervised-histopathology on GitHub",
        mean=_HALVES,
        std=_HALVES,
    ),
    BuiltIn(
        name="uni",
        blueprint=_vit("vit_large_patch16_224"),
        dim=1024,
        licence="cc-by-nc-nd-4.0",
        hub_id="MahmoodLab/UNI",
        gated=True,
    ),
    BuiltIn(
        name="uni2-h",
        blueprint=_vit(
            "vit_giant_patch14_224",
            depth=24,
            num_heads=24,
            embed_dim=1536,
            mlp_ratio=5.33334,
            no_embed_class=True,
            reg_tokens=8,
            **_SWIGLU,
        ),
        dim=1536,
        licence="cc-by-nc-nd-4.0",
        hub_id="MahmoodLab/UNI2-h",
        gated=True,
    ),
    _virchow("Virchow", "apache-2.0", registers=0),
    _virchow("Virchow2", "cc-by-nc-nd-4.0", registers=4),
    _bioptimus("H-optimus-0", _GIANT, 1536, "apache-2.0"),
    _bioptimus("H-optimus-1", _GIANT, 1536, "cc-by-nc-nd-4.0"),
    _bioptimus(
        "H0-mini",
        _vit("vit_base_patch14_reg4_dinov2", mlp_ratio=5.33334, **_SWIGLU),
        768,
        "cc-by-nc-nd-4.0",
    ),
    BuiltIn(
        name="prov-gigapath",
        blueprint=_vit("vit_giant_patch14_dinov2", patch_size=16),
        dim=1536,
        licence="research use",
        hub_id="prov-gigapath/prov-gigapath",
        gated=True,
    ),
    BuiltIn(
        name="midnight-12k",
        blueprint=_transformers("dinov2", CLASS_AND_MEAN),
        dim=3072,
        licence="mit",
        hub_id="kaiko-ai/midnight",
        mean=_HALVES,
        std=_HALVES,
    ),
    BuiltIn(
        name="openmidnight",
        blueprint=_GIANT,
        dim=1536,
        licence="apache-2.0",
        hub_id="SophontAI/OpenMidnight",
        weights_file="teacher_checkpoint_load.pt",
        gated=True,
    ),
    _hibou("b", 768),
    _hibou("L", 1024),
    BuiltIn(
        name="gpfm",
        blueprint=_vit("vit_large_patch14_dinov2"),
        dim=1024,
        licence="mit",
        hub_id="majiabo/GPFM",
        weights_file="GPFM.pth",
    ),
    BuiltIn(
        name="plip",
        blueprint=_transformers("clip", PROJECTION),
        dim=512,
        licence="unknown",  # Its authors state one for their code only.
        hub_id="vinid/plip",
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
    ),
)


def built_in_named(name: str | None) -> BuiltIn | None:
    return next((built_in for built_in in BUILT_INS if built_in.name == name), None)
