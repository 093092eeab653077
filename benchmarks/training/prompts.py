"""Prompts for code and prose, made from templates. Every fifth subject is held out of training."""

import itertools
import random
from collections.abc import Sequence

KINDS = ("code", "prose")

_TASKS = """reverses a string, checks whether a number is prime, finds the largest number in a list,
counts the vowels in a word, merges two sorted lists, computes a factorial, removes duplicates from a list,
converts Celsius to Fahrenheit, checks whether a word is a palindrome, sums the digits of a number,
performs a binary search, sorts a list by insertion, counts the words in a sentence, flattens a nested list,
finds the greatest common divisor, returns the first n Fibonacci numbers, reads a file line by line,
transposes a matrix, capitalises each word, finds the median of a list, checks whether brackets are balanced,
converts a number to binary, finds the longest word in a text, rotates an array, validates an email address,
computes the area of a circle, shuffles a deck of cards, parses a date, finds the intersection of two sets,
checks for a leap year, reverses a linked list, computes the height of a binary tree, multiplies two matrices,
finds the most frequent element, generates a random password, splits a list into chunks, calculates compound interest,
checks whether two words are anagrams, finds the shortest path in a graph, formats seconds as hours and minutes,
writes rows to a CSV file, computes a moving average, finds the missing number in a range, encodes a Caesar cipher,
swaps the keys and values of a dictionary, lists the files in a folder, filters out the odd numbers,
measures the distance between two points, prints a multiplication table, finds the second smallest number,
implements a stack, implements a queue, sorts by bubble sort, sorts by quicksort, lists all permutations of a string,
downloads a web page, loads settings from JSON, trims the spaces around a string, computes a standard deviation,
converts Roman numerals, simulates rolling two dice, finds the prime factors of a number, joins two dictionaries,
raises a number to a power, counts the lines in a file, finds pairs with a given sum, computes a dot product,
compresses repeated characters, calculates a body mass index, replaces a word in a text"""

_TOPICS = """volcanoes, the water cycle, honey bees, ancient Rome, black holes, learning a language, public libraries,
coral reefs, the printing press, baking bread, electric cars, sleep, the Amazon rainforest, chess, earthquakes,
saving money, jazz, the immune system, recycling, lighthouses, photosynthesis, remote work, the Moon, friendship,
running a marathon, ancient Egypt, vaccines, gardening, the internet, wolves, solar power, meditation, the Renaissance,
coffee, glaciers, job interviews, democracy, whales, photography, bridges, inflation, deserts, time management,
dinosaurs, the Silk Road, healthy eating, hurricanes, poetry, trains, artificial intelligence, camping,
the human heart, museums, gravity, football, bird migration, online privacy, the Industrial Revolution, tea,
teamwork, rivers, the piano, Mars, volunteering, evolution, cycling, castles, public speaking, magnets, city parks,
the Olympic Games, mushrooms, maps, starting a business, the Arctic, memory, sailing, wind farms, theatre, penguins"""

_SUBJECTS = {"code": _TASKS, "prose": _TOPICS}
_TEMPLATES = {
    "code": (
        "Write a {language} function that {subject}.",
        "Show me {language} code that {subject}.",
        "I need a short {language} program that {subject}.",
        "How do I write a function in {language} that {subject}?",
        "Implement a method that {subject}, in {language}.",
        "Can you give me a {language} script that {subject}?",
    ),
    "prose": (
        "Write a paragraph about {subject}.",
        "Explain {subject} to {reader}.",
        "What should {reader} know about {subject}?",
        "Write a short story that involves {subject}.",
        "Why do people care about {subject}?",
        "Tell me some interesting facts about {subject}.",
        "Write a letter to {reader} about {subject}.",
        "Begin an essay on {subject} for {reader}.",
    ),
}
_ENDINGS = {
    "code": ("", "", " Add comments.", " Include an example.", " Explain how it works.", " Handle invalid input."),
    "prose": ("", "", " Keep it simple.", " Give an example.", " Be detailed.", " Use a friendly tone."),
}
_LANGUAGES = ("Python", "Python", "Python", "JavaScript", "Java", "C++")
_READERS = ("a child", "a student", "a beginner", "a friend", "a teacher", "a traveller")
_MADE_UP = {
    "code": (
        "counts each {} in a list",
        "sorts {} records by {}",
        "finds the {} of a {}",
        "updates a {}",
        "checks a {}",
    ),
    "prose": ("{}", "{}", "{} and {}", "the history of {}", "the role of {} in {}"),
}


def training_prompts(count: int, words: Sequence[str]) -> list[str]:
    """Return prompts whose subjects mostly come from `words`, so that a drafter learns to read a prompt."""
    rng, listed, prompts = random.Random(0), {kind: _subjects(kind, held_out=False) for kind in KINDS}, []
    for kind in itertools.islice(itertools.cycle(KINDS), count):
        made_up = rng.choice(_MADE_UP[kind]).format(*rng.choices(words, k=2))
        subject = made_up if rng.random() < 0.6 and made_up not in _subjects(kind, True) else rng.choice(listed[kind])
        prompts.append(_prompt(kind, subject, rng))
    return prompts


def unseen_prompts(kind: str) -> list[str]:
    """Return distinct prompts, in a fixed order that cycles through the held-out subjects."""
    rng = random.Random(1)
    return list(dict.fromkeys(_prompt(kind, subject, rng) for subject in _subjects(kind, held_out=True) * 12))


def _subjects(kind: str, held_out: bool) -> list[str]:
    return [each.strip() for i, each in enumerate(_SUBJECTS[kind].split(",")) if (i % 5 == 4) == held_out]


def _prompt(kind: str, subject: str, rng: random.Random) -> str:
    blanks = dict(subject=subject, language=rng.choice(_LANGUAGES), reader=rng.choice(_READERS))
    return rng.choice(_TEMPLATES[kind]).format(**blanks) + rng.choice(_ENDINGS[kind])
