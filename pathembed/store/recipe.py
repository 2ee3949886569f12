"""How a collection's vectors were made, here or by another tool. Two recipes never mix."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from typing import Self

from pathembed.errors import RecipeError
from pathembed.slides.tiling import Tiling
from pathembed.store.records import SlideInfo

MPP_AT_1X = 10
"""The usual scale of scanners: 20× is 0.5 µm/px."""
UNNAMED = "unnamed"
"""The encoder of imported features, where neither their files nor the user named one."""


@dataclass(frozen=True)
class Recipe:
    """The model and the tiling. Imported features have neither a `source` nor a `tiling`."""

    encoder: str
    fingerprint: str
    dim: int
    source: str | None = None
    revision: str | None = None
    tiling: Tiling | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        if tiling := values["tiling"]:
            values["tiling"] = Tiling(**{"tissue_rule": 1} | tiling)
        return cls(**values)

    def has_same_model(self, other: "Recipe") -> bool:
        return (other.fingerprint, other.dim) == (self.fingerprint, self.dim)

    def require_same_model(self, other: "Recipe") -> None:
        """Refuse `other` unless its vectors can be compared with this recipe's."""
        if not self.has_same_model(other):
            raise RecipeError(
                f"The collection holds vectors of {self.model_title}, which cannot be mixed with "
                f"those of {other.model_title}. Use the same model, or another collection."
            )

    def require_same(self, other: "Recipe") -> None:
        """Refuse `other` unless both its model and its tiling are this recipe's."""
        self.require_same_model(other)
        if changes := self.tiling_changes(other).values():
            raise RecipeError(
                f"The collection was tiled another way: {'; '.join(changes)}. "
                "Leave these options out to inherit them, or use another collection."
            )

    def tiling_changes(self, other: "Recipe") -> dict[str, str]:
        """A phrase for each tiling option that differs, by name. In it, "there" is this recipe."""
        return {
            field.name: f"{field.name} is {ours} there, not {theirs}"
            for field in fields(Tiling)
            if field.compare
            and (ours := getattr(self.tiling, field.name, None))
            != (theirs := getattr(other.tiling, field.name, None))
        }

    @property
    def model_title(self) -> str:
        """The model, as messages name it."""
        return f"{self.encoder} (fingerprint {self.fingerprint[:12]}, {self.dim} wide)"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The tool and settings that made imported features. Only bags of one origin are mixed.

    For TRIDENT, `tile_um` is nominal.
    """

    tool: str
    encoder: str
    tile_px: int | None = None
    tile_um: float | None = None
    overlap_px: int = field(default=0, compare=False)

    def recipe(self, dim: int) -> Recipe:
        """The fingerprint includes the tool, as one encoder gives other vectors in another tool."""
        identity = json.dumps(
            ["imported", self.tool, self.encoder, self.tile_px, self.tile_um, dim]
        )
        return Recipe(self.encoder, hashlib.sha256(identity.encode()).hexdigest(), dim)

    def __str__(self) -> str:
        tile = f", tiles of {self.tile_um:g} µm" if self.tile_um else ""
        pixels = f", {self.tile_px} px" if self.tile_px else ""
        return f"{self.tool.upper()}, {self.encoder} encoder{tile}{pixels}"


@dataclass(frozen=True)
class ImportSettings:
    """An imported slide's `settings`.

    With `coords_in_um`, the slide's scale was unknown, and its coordinates count whole µm.
    """

    origin: Origin
    coords_in_um: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @classmethod
    def of(cls, slide: SlideInfo) -> Self | None:
        if slide.kind != "imported" or not slide.settings:
            return None
        values = json.loads(slide.settings)
        return cls(Origin(**values["origin"]), values["coords_in_um"])


def coords_in_um(slide: SlideInfo) -> bool:
    """Whether a slide's coordinates are µm in place of level-0 pixels."""
    settings = ImportSettings.of(slide)
    return settings is not None and settings.coords_in_um
