"""A language task of your own, over several turns: find a number from hints of higher and lower.

Train on it with `task.name=examples/guess.py:Guess`. `task.args` go to the constructor.
"""

import re


class Guess:
    def __init__(self, highest=100, turns=4):
        self.highest, self.turns = highest, turns

    def problem(self, random):
        return random.randint(1, self.highest)  # draw from `random`, so that the seed decides the problem

    def play(self, problem):
        prompt = f"Guess my number, from 1 to {self.highest}. Reply with one number."
        nearest = 0.0
        for _ in range(self.turns):
            reply = yield prompt
            # A small model often repeats the range or the hint before it guesses. Two guesses are no guess.
            said = re.sub(rf"(?i)\b1 (to|and) {self.highest}\b|than \d+", "", reply)
            numbers = {float(digits) for digits in re.findall(r"-?\d+(?:\.\d+)?", said)}
            number = numbers.pop() if len(numbers) == 1 else 0.0
            guess = int(number) if number.is_integer() and 1 <= number <= self.highest else None
            reply.note(exact=guess == problem, format=guess is not None)
            if guess is None:
                prompt = "Reply with one number."
                continue
            # Partial reward tells members apart long before any of them wins.
            nearest = max(nearest, 1 - abs(guess - problem) / self.highest)
            if guess == problem:
                break
            prompt = f"{'Higher' if problem > guess else 'Lower'} than {guess}. Guess again."
        return {"found": float(guess == problem), "nearest": nearest}
