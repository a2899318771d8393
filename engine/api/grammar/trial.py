"""A program that compiles grammars. It reads pairs of a field and a grammar, the whole request's first.

It prints why one is not valid, and a signal ends it if they take too much time or stack.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

COMPILE_S = 0.25  # of CPU time: the worker compiles a grammar within a turn
_STACK_BYTES = 1 << 21  # less than the worker has


def _try(grammars: list[tuple[str, str]]) -> None:
    from llguidance import LLMatcher

    signal.setitimer(signal.ITIMER_PROF, COMPILE_S)
    (field, whole), *parts = grammars
    if fault := LLMatcher.validate_grammar(whole):
        signal.setitimer(signal.ITIMER_PROF, 4 * COMPILE_S)
        faults = ((name, found) for name, part in parts if (found := LLMatcher.validate_grammar(part)))
        field, fault = next(faults, (field, fault))
        # Without the place in the grammar, which the client has never seen.
        cause = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", fault, flags=re.DOTALL)
        sys.stdout.buffer.write(f"{field[:200]}: {' '.join(cause.split())[:300]}".encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_try, json.load(sys.stdin.buffer)).result()
