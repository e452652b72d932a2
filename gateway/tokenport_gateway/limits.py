"""What a gateway takes from its callers. Each field is a flag, and its note is the flag's help.

These bound the cost of reading a request. Limits on what it means, such as its messages, are the model server's.
"""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True, kw_only=True)
class HttpLimits:
    max_header_size: Annotated[int, "The most bytes in a request's line and headers."] = 2**16
    max_body_size: Annotated[int, "The largest HTTP body."] = 32 * 2**20
    max_total_body_size: Annotated[int, "The most bytes of all HTTP bodies in progress. More are refused."] = 2**27
    max_json_depth: Annotated[int, "The deepest nesting in a body."] = 128
    max_json_values: Annotated[int, "The most values in a body, such as token ids."] = 2**20
    max_json_objects: Annotated[int, "The most objects and arrays in a body."] = 2**15
    max_json_keys: Annotated[int, "The most keys in a body, over all its objects."] = 2**18
    max_prompts: Annotated[int, "The most prompts in a list, for /v1/completions."] = 2048
    stall_seconds: Annotated[int, "Cut off a caller that takes so long over its headers, or stops for so long."] = 30
