"""Detects broken drivers, which OpenCL itself skips silently."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_LISTING = "/etc/OpenCL/vendors"
_RUSTICL_ADVICE = (
    "Mesa's rusticl offers only the drivers that RUSTICL_ENABLE names, such as radeonsi for AMD, "
    "iris for Intel or panfrost for Mali"
)


def driver_fault(working: int) -> str | None:
    """Describe the fault if more drivers are installed than the `working` ones with a device."""
    libraries = _installed()
    if len(libraries) <= working:
        return None
    for library in libraries:
        try:
            ctypes.CDLL(library)
        except (OSError, ValueError) as error:
            return f"an OpenCL driver cannot be loaded: {error}"
    fault = f"an OpenCL driver offers no device: {' or '.join(libraries)}"
    if any("rusticl" in name.lower() for name in libraries) and "RUSTICL_ENABLE" not in os.environ:
        fault += f" ({_RUSTICL_ADVICE})"
    return fault


def _installed() -> list[str]:
    """Return the installed drivers' libraries. Each driver registers its own in a file."""
    listing, libraries = Path(os.environ.get("OCL_ICD_VENDORS") or _LISTING), set()
    for path in [listing] if listing.suffix == ".icd" else listing.glob("*.icd"):
        with suppress(OSError):
            libraries.add(os.fsdecode(path.read_bytes()).strip())
    return sorted(libraries - {""})
