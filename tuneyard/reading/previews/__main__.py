"""One preview in a process of its own, which limits itself: a small file can unpack to any size.

A `PreviewRequest` comes on standard input, and a `FilePreview` leaves on standard output.
"""

import resource
import sys

from .first_rows import CutShortError, preview
from .messages import FilePreview, PreviewRequest

_LIMITS = {resource.RLIMIT_DATA: 512 << 20, resource.RLIMIT_CPU: 10, resource.RLIMIT_CORE: 0}


def main() -> None:
    for kind, most in _LIMITS.items():
        inherited, _ = resource.getrlimit(kind)
        limit = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
        resource.setrlimit(kind, (limit, limit))
    try:
        shown = preview(PreviewRequest.model_validate_json(sys.stdin.buffer.read()))
    except CutShortError:
        shown = FilePreview(unavailable="It is too large for its first rows to be fetched.")
    except MemoryError:
        shown = FilePreview(unavailable="Its first rows need more memory than a preview may take.")
    except ModuleNotFoundError as error:
        shown = FilePreview(unavailable=f"Its format needs {error.name}, which is not installed beside the service.")
    sys.stdout.buffer.write(shown.model_dump_json().encode())


if __name__ == "__main__":
    main()
