"""Shows the examples in docstrings as code, where Markdown would see nested quotations."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>>.*?(?=\n\n|\Z)", "```pycon\n\\g<0>\n```", obj.docstring.value
            )
