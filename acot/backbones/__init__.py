"""The backbone registry. Each backbone is one `BackboneSpec` in its own module, and none imports torch."""

from acot.backbones.spec import BackboneSpec, ImageTemplate
from acot.registry import Interface, Registry

BACKBONES: Registry[BackboneSpec] = Registry(
    "backbone",
    "acot.backbones",
    {
        "tiny": "acot.backbones.tiny:SPEC",
        "pi05": "acot.backbones.pi05:SPEC",
        "smolvlm": "acot.backbones.smolvlm:SPEC",
    },
    Interface("an acot.backbones.BackboneSpec", lambda entry: isinstance(entry, BackboneSpec)),
)

__all__ = ["BACKBONES", "BackboneSpec", "ImageTemplate"]
