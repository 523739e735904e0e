"""The fork server's last import. Otherwise each fork's garbage collector would go through, and so copy, all
that the other imports have made."""

import gc

gc.freeze()
