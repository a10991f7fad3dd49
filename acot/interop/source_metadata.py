"""The training settings and statistics that another project's checkpoint records."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from acot.codec.codec import Quantity
from acot.interop.import_options import ImportOptions
from acot.interop.normalization import ScalingRule, SourceStatistics


@dataclass(frozen=True)
class SourceMetadata:
    """Empty `scaling_rules` select openpi's. `hints` extend the help of missing options, by option key."""

    options: ImportOptions
    statistics: Mapping[Quantity, SourceStatistics] = field(default_factory=dict)
    scaling_rules: Mapping[Quantity, ScalingRule] = field(default_factory=dict)
    hints: Mapping[str, str] = field(default_factory=dict)
