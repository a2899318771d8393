"""A program that compiles grammars. It reads pairs of a field and a grammar, the whole request's last.

It prints why one is not valid, and a signal ends it if they take too much time or stack.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

# This limits the CPU time, because the worker compiles a grammar within one turn.
COMPILE_S = 0.25
# The stack is smaller than the worker's, so a grammar that passes here is safe there.
_STACK_BYTES = 1 << 21


def _try(grammars: list[tuple[str, str]]) -> None:
    from llguidance import LLMatcher

    *schemas, whole = grammars
    for some, limit_s in ((schemas, 2 * COMPILE_S), ([whole], COMPILE_S)):
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        for field, grammar in some:
            if fault := LLMatcher.validate_grammar(grammar):
                # The message leaves out the place in the grammar, which the client has never seen.
                cause = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", fault, flags=re.DOTALL)
                sys.stdout.buffer.write(f"{field[:200]}: {' '.join(cause.split())[:300]}".encode())
                return


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_try, json.load(sys.stdin.buffer)).result()
