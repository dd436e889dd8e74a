"""A reward that no default was tuned for: the share of one letter in a story."""

from covey.llm.tasks.words import common_words


class Letter:
    def __init__(self, letter="o"):
        self.letter = letter

    def problem(self, random):
        return random.choice(common_words(4, 6))

    def play(self, problem):
        reply = yield f"Write a short story that uses the word {problem}."
        return reply.lower().count(self.letter) / max(len(reply), 1)
