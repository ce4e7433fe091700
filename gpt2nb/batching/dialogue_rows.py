"""Packing dialogues into rows: as many of a dialogue's replies as fit in the context, so that each is learned once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..data.turns import Dialogue
from ..tokenizer.markers import OwnMarkers
from .distractors import Distractors, Ranked
from .turn_format import PERSONA, ChatHistory, ChatMessage, Reply, TokenSpan, TurnFormat, length

REPLYS_SHARE = 0.75
"""Of the context, what a reply may take when it and its prompt do not both fit."""


@dataclass
class DialogueRow:
    """Tokens, and for each whether it is learned."""

    ids: list[int] = field(default_factory=list)
    roles: list[int] = field(default_factory=list)
    learned: list[bool] = field(default_factory=list)
    ranked: list[Ranked] = field(default_factory=list)

    def is_start_of(self, prompt: list[TokenSpan]) -> bool:
        return [each for part in prompt for each in part.ids][: len(self.ids)] == self.ids

    def complete(self, prompt: list[TokenSpan], learned: bool) -> None:
        """Add the rest of a prompt that starts with this row."""
        held = len(self.ids)
        for part in prompt:
            self.add(TokenSpan(part.ids[held:], part.role), learned)
            held = max(0, held - len(part.ids))

    def add(self, part: TokenSpan, learned: bool) -> None:
        self.ids += part.ids
        self.roles += [part.role] * len(part.ids)
        self.learned += [learned] * len(part.ids)


class _Target(NamedTuple):
    """A message to learn."""

    place: int
    """Among the messages."""
    reply: Reply
    turn: int | None
    """Its index in the dialogue, if it is a reply that can be ranked."""


class Packer:
    """Makes the rows of dialogues, and counts what does not fit."""

    def __init__(self, turns: TurnFormat, context: int, replies_only: bool, distractors: Distractors | None) -> None:
        self._format = turns
        self._context = context
        self._replies_only = replies_only
        self._distractors = distractors
        self._own_markers = OwnMarkers(turns.tokenizer, turns.tokenizer.end_ids)
        self.lost: Counter[str] = Counter()
        """How many replies lost each kind of thing: "history", "prompt", "ending", "reasoning" or "tools"."""
        self.needed = 0
        """The context at which no prompt or reply would be cut, and no more turns dropped than are now."""
        self.longest_reply = 0

    def rows(self, dialogue: Dialogue) -> Iterator[DialogueRow]:
        """Yield the rows of one dialogue."""
        sides = sorted({index % 2 for index in dialogue.replies})
        learns_users = not self._replies_only and len(sides) == 1
        if len(sides) == 2 and not self._format.tells_speakers_apart:
            yield from self._pack(dialogue, *self._script(dialogue, 1, set(dialogue.replies)), False)
            return
        for side in sides:  # where both sides' turns are replies, each is the bot once
            learned = {index for index in dialogue.replies if index % 2 == side}
            if learns_users and self._format.turns_stand_alone:
                learned.update(range(side + 1, len(dialogue.turns), 2))
            yield from self._pack(dialogue, *self._script(dialogue, side, learned), learns_users)

    def _script(self, dialogue: Dialogue, side: int, learned: set[int]) -> tuple[list[ChatMessage], list[_Target]]:
        """Return a dialogue's messages, with the turns of one side as the bot's, and those of them to learn."""
        messages: list[ChatMessage] = []
        targets = []
        for index, text in enumerate(dialogue.turns):
            is_learned = index in learned and index > 0
            steps = dialogue.tool_steps.get(index, ())
            if steps and not self._format.takes_tools(steps):  # the model would learn to make the results up
                self.lost["tools"] += is_learned
                steps = ()
                is_learned = False
            is_only_a_call = not text and index in dialogue.tool_steps  # with which the dialogue ends
            for number, step in enumerate(map(dict, steps), 1):
                thought = step.pop("reasoning_content", "")
                if is_only_a_call and number == len(steps):
                    thought = thought or dialogue.reasoning.get(index, "")
                if is_learned and step["role"] == "assistant":
                    targets.append(_Target(len(messages), Reply(step, reasoning=self._placed(thought)), None))
                messages.append(step)
            if is_only_a_call:
                continue

            if index == 0:
                text = self._own_markers.without_start(text)
            is_bots = index % 2 == side
            role = "assistant" if is_bots else "user"
            reply = Reply({"role": role, "content": text})
            if is_bots or is_learned:
                reply = self._format.as_reply(self._own_markers.without_end(text), role)
            if is_learned:
                reply = reply._replace(reasoning=reply.reasoning or self._placed(dialogue.reasoning.get(index, "")))
                targets.append(_Target(len(messages), reply, index if index in dialogue.replies else None))
            messages.append(reply.message)  # later replies see the answer alone, as they do in a chat
        return messages, targets

    def _placed(self, reasoning: str) -> str:
        """Return a reply's reasoning if the format has a place for it, and else count it as lost."""
        if reasoning and not self._format.takes_reasoning:
            self.lost["reasoning"] += 1
            return ""
        return reasoning

    def _pack(
        self, dialogue: Dialogue, messages: list[ChatMessage], targets: list[_Target], learns_users: bool
    ) -> Iterator[DialogueRow]:
        """Yield rows. Each goes on for as long as the next reply fits, and its prompt starts with the row."""
        persona = " ".join(dialogue.persona)
        # A template's dialogue must start with the user.
        first = 0 if self._format.turns_stand_alone or messages[0]["role"] == "user" else 1
        start = first  # the oldest message that the model reads
        last_learned = 0
        row = DialogueRow()
        for target in targets:
            history = ChatHistory(persona, messages[start : target.place], dialogue.tools)
            reply, wrong = self._reply_and_distractors(dialogue, history, target)
            longest = max(map(len, [reply.ids, *wrong]))
            prompt = self._format.prompt(history)
            is_full = length(prompt) + longest > self._context
            if is_full:
                more_to_come = bool(row.ids) and target is not targets[-1]
                dropped, prompt = self._fitted(history, prompt, longest, more_to_come)
                start += dropped
            self.lost["history"] += start > first
            self.needed = max(self.needed, length(prompt) + longest)

            if row.ids and (is_full or not row.is_start_of(prompt)):
                yield row
                row = DialogueRow()
            adds_one_users_turn = bool(row.ids) and target.place == last_learned + 2 and target.turn is not None
            row.complete(prompt, learned=learns_users and adds_one_users_turn)
            if wrong:
                row.ranked.append(Ranked(len(row.ids), len(row.ids) + len(reply.ids), wrong))
            row.add(reply, learned=True)
            last_learned = target.place
        if row.ids:
            yield row

    def _reply_and_distractors(
        self, dialogue: Dialogue, history: ChatHistory, target: _Target
    ) -> tuple[TokenSpan, list[list[int]]]:
        """Lay out a reply and the wrong ones beside it. They lose their ends if they would crowd out the prompt."""
        last_turn = history.since(self._format.oldest_kept(history, 0))
        reply = self._format.reply(last_turn, target.reply)
        if target.reply.message["role"] == "assistant":
            self.longest_reply = max(self.longest_reply, len(reply.ids))
        longest = max(1, int(self._context * REPLYS_SHARE))
        if len(reply.ids) > longest:
            asked = length(self._format.prompt(last_turn))
            self.needed = max(self.needed, asked + len(reply.ids))
            longest = max(longest, self._context - asked)
            self.lost["ending"] += len(reply.ids) > longest
        wrong = []
        if self._distractors and target.turn is not None:
            for text in self._distractors.draw(dialogue, target.turn):
                candidate = self._format.reply(last_turn, Reply({"role": "assistant", "content": text}))
                wrong.append(candidate.ids[:longest])
        return TokenSpan(reply.ids[:longest], reply.role), wrong

    def _fitted(
        self, history: ChatHistory, whole: list[TokenSpan], reply: int, more_to_come: bool
    ) -> tuple[int, list[TokenSpan]]:
        """Make a prompt fit before `reply` tokens. Return how many old messages that drops, and the prompt."""
        room = max(1, self._context - reply)
        persona = length([part for part in whole if part.role == PERSONA])
        half_a_row = (self._context + persona) // 2  # which leaves the other half to the replies that follow
        dropped = self._format.oldest_kept(history, min(room, half_a_row) if more_to_come else room)
        kept = history.since(dropped)
        prompt = self._format.prompt(kept)
        self.needed = max(self.needed, self._context, length(prompt) + reply)
        if length(prompt) <= room:
            return dropped, prompt
        self.lost["prompt"] += 1
        return dropped, self._format.shortened(kept, room)
