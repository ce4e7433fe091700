"""Dialogues as tokens, for a model that has a chat template of its own.

A template may fold the persona into the first turn, or rewrite earlier replies. So it is never taken apart: each reply
is learned after exactly the tokens that chat would give the model at that point.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..chat_template import ChatTemplate, template_of
from ..errors import Error
from ..tokenizer import Tokenizer
from .conversations import BOT, USER, Conversations, Distractors, Row, Turn, TurnFormat
from .turns import Dialogue


def turn_format(tokenizer: Tokenizer, speakers: tuple[str, ...], segments: tuple[int, ...]) -> TurnFormat:
    """The model's own template, unless it was trained on our speakers or segments, or that template is our format."""
    template, ours = tokenizer.chat_template, TurnFormat(tokenizer, speakers, segments)
    if template is None or speakers or segments:
        return ours
    with suppress(Error):
        if template.render(["a"], "bcd") == ChatTemplate(template_for(ours), {}).render(["a"], "bcd"):
            return ours
    return TemplateFormat(tokenizer, template=template)


def template_for(turns: TurnFormat) -> str:
    """With which transformers lays out a dialogue as `turns` does."""
    tokenizer = turns.tokenizer
    return template_of(tokenizer.decode(tokenizer.opened([])), turns.speakers, tokenizer.decode([tokenizer.eos_id]))


@dataclass(frozen=True, kw_only=True)
class TemplateFormat(TurnFormat):
    template: ChatTemplate

    def turn(self, text: str, role: int) -> Turn:
        return self.reply((), ["Hello"], text), role

    def history(self, persona: Sequence[str], turns: Sequence[str], room: int) -> list[Turn]:
        return [(self.prompt(persona, turns[self.oldest_kept(persona, turns, room) :])[-room:], USER)]

    def prompt(self, persona: Sequence[str], turns: Sequence[str]) -> list[int]:
        return self.tokenizer.encode(self.template.render(persona, turns))

    def oldest_kept(self, persona: Sequence[str], turns: Sequence[str], room: int) -> int:
        """The first of the user's turns from which the prompt fits in `room` tokens, or else the last."""
        starts = range(len(turns) - 1, max(len(turns) - 1 - room, -1), -2)  # each turn has a token at least
        too_long = bisect_left(starts, True, key=lambda start: len(self.prompt(persona, turns[start:])) > room)
        return starts[max(too_long - 1, 0)] if starts else 0

    def reply(self, persona: Sequence[str], turns: Sequence[str], text: str) -> list[int]:
        """What the model should write after `turns`, up to the token that ends it."""
        before, whole = self.template.render(persona, turns), self.template.render(persona, [*turns, text])
        written = whole[len(before) :] if whole.startswith(before) else text
        prompt, joined, alone = self.tokenizer.encode_batch([before, before + written, written])
        ids = joined[len(prompt) :] if joined[: len(prompt)] == prompt else alone
        ends = [index for index, each in enumerate(ids) if each in self.tokenizer.end_ids]
        return ids[: ends[-1] + 1] if ends else [*ids, self.tokenizer.eos_id]


class TemplatedConversations(Conversations):
    """A row goes on for as long as each prompt starts with all that the row holds."""

    _format: TemplateFormat

    def _rows_of(self, dialogue: Dialogue, replies_only: bool, distractors: Distractors | None) -> Iterator[Row]:
        sides = {index % 2 for index in dialogue.replies}
        for side in sorted(sides):  # where both sides' turns are replies, each is the bot once
            replies = sorted(index for index in dialogue.replies if index % 2 == side and index)
            yield from self._rows_for(dialogue, replies, learns_prompts=not replies_only and len(sides) == 1)

    def _rows_for(self, dialogue: Dialogue, replies: list[int], learns_prompts: bool) -> Iterator[Row]:
        persona, turns, longest = dialogue.persona, dialogue.turns, max(1, self._context * 3 // 4)
        row: Row | None = None
        start = 0
        for index in replies:
            reply = self._format.reply(persona, turns[index - 1 : index], turns[index])
            self.shortened += len(reply) > longest
            reply = reply[:longest]
            room = max(1, self._context - len(reply))
            held = self._format.flatten(row.turns)[0] if row else []
            prompt = self._format.prompt(persona, turns[start:index]) if row else []
            if row and len(prompt) <= room and prompt[: len(held)] == held:
                row.learned += [len(row.turns)] if learns_prompts else []
                row.turns.append((prompt[len(held) :], USER))
            else:
                if row:
                    yield row
                # After a full row, half the room is left for the replies to come.
                share = min(room, self._context // 2) if len(prompt) > room and index < replies[-1] else room
                start = self._format.oldest_kept(persona, turns[:index], share)
                row = Row([(self._format.prompt(persona, turns[start:index])[-room:], USER)])
            row.learned.append(len(row.turns))
            row.turns.append((reply, BOT))
        if row:
            yield row


def conversations(
    dialogues: Sequence[Dialogue], turns: TurnFormat, context: int, replies_only: bool, wrong: Distractors | None
) -> Conversations:
    kind = TemplatedConversations if isinstance(turns, TemplateFormat) else Conversations
    return kind(dialogues, turns, context, replies_only, wrong)
