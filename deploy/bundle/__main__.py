"""Usage: python deploy/bundle TOOLS WHEEL_DIR

For deploy/wheel. Makes an unpacked wheel self-contained, with libraries from the conda environment TOOLS.
"""

import sys
from pathlib import Path

import libraries
import licences

tools, wheel = map(Path, sys.argv[1:])
[metadata] = wheel.glob("*.dist-info")
licences.collect(tools, libraries.bundle(tools, wheel / "dsparam/native"), metadata / "licenses/bundled")
