"""Any Gymnasium environment as the suite `gym:ID`."""

from acot.errors import import_extra

import_extra("gymnasium", "gym", "A Gymnasium suite")
