"""Everything that the kernel, the fork server and the ranks say to each other.

Messages are small. Objects travel in a shared-memory segment whose descriptor comes with the message,
and a `Span` says where in the segment they lie.
"""

from nbddp._protocol.messages.checks import *
from nbddp._protocol.messages.groups import *
from nbddp._protocol.messages.orders import *
from nbddp._protocol.messages.peeks import *
from nbddp._protocol.messages.progress import *
from nbddp._protocol.messages.replies import *

FromRank = Report | Response | Peeked | RankExited | Evidence | RollCall  # noqa: F405
