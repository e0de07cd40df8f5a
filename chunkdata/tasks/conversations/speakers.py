"""Conversations in which only a message's `name` tells who is speaking."""

from collections.abc import Iterator
from dataclasses import replace

from chunkdata.chat.renderer import Conversation, ConversationRenderer
from chunkdata.chat.shapes.doubts import Doubt
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.tally import Tally


def merged_speakers(sample: Sample, renderer: ConversationRenderer) -> Iterator[Doubt]:
    """One doubt, if a role has several speakers and the renderer does not tell them apart.

    A role's only name says nothing that the role does not, and a tool's follows from its call.
    """
    for side in sample.chosen or [], sample.rejected or []:
        whole = Conversation(sample.conversation() + side, sample.tools, sample.generation_config)
        named = [each for each in whole.messages if "name" in each and each["role"] != "tool"]
        for role in dict.fromkeys(each["role"] for each in named):
            names = [*dict.fromkeys(each["name"] for each in named if each["role"] == role)]
            if len(names) > 1 and _is_rendered_alike(whole, role, names[0], renderer):
                yield (
                    "unrendered_speakers",
                    f"the chat template leaves out the names of {names[0]!r} and {names[1]!r}, so "
                    f"both would speak as one {role}. Write the names into the content in a "
                    "transform, or pass a chat_template that does.",
                )
                return


def _is_rendered_alike(
    given: Conversation, role: str, name: str, renderer: ConversationRenderer
) -> bool:
    """With one name for all named messages of that role."""
    messages = [
        each | {"name": name} if each["role"] == role and "name" in each else each
        for each in given.messages
    ]
    first, second = renderer.render_all([given, replace(given, messages=messages)], Tally())
    if isinstance(first, BadSample) or isinstance(second, BadSample):
        return False  # The task's own render reports it.
    return first.ids.tobytes() == second.ids.tobytes()
