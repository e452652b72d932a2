"""`tokenport serve --random-weights` for `make gpu`, which may meet a transformers as old as 5.17.

That cannot keep control tokens in a caller's text from counting as such, so tokenport itself does not start on it.
The tokenizer for random weights has no control tokens, so here a stand-in will do.
"""

import sys

from transformers import TokenizersBackend
from transformers.utils import chat_template_utils

from tokenport_cli.main import main

if __name__ == "__main__":
    if not hasattr(chat_template_utils, "mark_control_tokens"):
        chat_template_utils.mark_control_tokens = lambda text, controls: controls.sub(r"<\g<0>>", text)
        TokenizersBackend.chat_control_tokens = None
    sys.argv[1:1] = "serve", "--random-weights"
    main()
