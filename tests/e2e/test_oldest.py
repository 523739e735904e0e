"""CI builds with Debian 12's libraries, and must not come to need what Ubuntu 22.04's lack. tests/oldest does
the whole check."""

import re
import subprocess

import pytest
from rig import PREFIX

pytestmark = pytest.mark.heavy

# All that jansson 2.14 and libuv 1.44 add to the versions before them, and glibc 2.36's version of a symbol.
TOO_NEW = re.compile(
    r"\b(json_object_(getn|setn_new|setn_new_nocheck|deln|iter_key_len)|uv_available_parallelism|\w+@GLIBC_2\.36)\b"
)


def test_nothing_is_called_that_the_oldest_libraries_lack():
    built = [*(PREFIX / "bin").iterdir(), PREFIX / "lib/libdsparam.so"]
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *built], text=True)
    assert "json_object_get" in symbols and not {found[0] for found in TOO_NEW.finditer(symbols)}
