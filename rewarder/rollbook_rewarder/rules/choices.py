"""Multiple choice: finding the letter that a reply settles on.

Each statement of a final answer is searched for mentions of an option's letter, leaving out the
article "A" and the pronoun "I". A letter that opens a box or follows a cue is the choice. In a
longer discussion, letters that are ruled out ("not B") are dropped, and the last one that is argued
for ("so C") is the choice. A reply that is left with several letters has chosen none.
"""

import re
import string
from dataclasses import dataclass, field

from rollbook_core.models.replies import final_answer
from rollbook_core.types import Task
from rollbook_rewarder.reward import NOT_APPLICABLE, NotApplicable
from rollbook_rewarder.rules.extraction.statements import (
    Statement,
    first_sentence,
    statements,
    without_fonts,
)
from rollbook_rewarder.rules.references import given_answers, last_question, malformed, read_schema

_PASSAGE = 4000  # characters read at each end of a reply that marks no answer
# Latin letters only, so that a letter is still alone amid Chinese.
_WORD = "[0-9A-Za-zÀ-ɏ]"
_MARKUP = re.compile(r"\*+|`|\$|\\[()\[\]]|(?<!\w)_+|_+(?!\w)|[\"“”{}]")
_QUOTED = re.compile(r"(?<!\w)['‘]([A-Z])['’]")
_WIDE = str.maketrans(
    "（）：，．" + "".join(map(chr, range(0xFF21, 0xFF3B))), "():,." + string.ascii_uppercase
)
_NAMED = r"(?:(?i:the\ )?(?i:option|choice|letter|answer)\ ?[:]?\ ?|选项?)"
_MENTION = re.compile(
    rf"""
    (?<!{_WORD}) (?P<named>{_NAMED})?
    (?: [(\[] (?P<enclosed>[A-Za-z]) [)\]]
      | (?<![-°^_\\'’.]) (?<![a-z]/) (?P<bare>[A-Z])
        (?!{_WORD}|['’-][a-z]|[+\#^_(]|\.[A-Z]\.|\ ?=) )
    """,
    re.VERBOSE,
)
_SMALL_LETTER = re.compile(rf"\A({_NAMED}?)([a-z])(?=\Z|\n|[.):,](?!\w)| (?:or|because|since)\b)")
# After "A" or "I", any other word shows that it is the article or the pronoun.
_PROSE_FOLLOWS = re.compile(
    r" (?!(?:is|and|or|because|since|as|which|with|for|but|seems|fits|looks|matches)\b)[a-z\d]"
)
_ALSO = re.compile(
    rf"""
    (?: [ ]?[,/&;+]?[ ]?\(?
        (?:(?:or|and|but|maybe|perhaps|possibly|also|it\ could\ be|或者?|和|、)[ ]?)*
      | (?:\ \([^()]*\))? [.,]? \s (?i:(?:but\ |or\ )?(?:or|maybe|perhaps|possibly)) \ )
    {_NAMED}? [(\[]? (?P<letter>[A-Z]|[a-z](?=[.)]|\Z)) (?!{_WORD}|['’])
    """,
    re.VERBOSE,
)
_ANOTHER_LABEL = re.compile(
    r"\.?(?:[^.\n]*?(?:\bor|\band|[,/;]))? ?"
    r"(?=\([A-Za-z]\)|[A-Z]\)|[A-Z]\. [a-z\d])\(?(?P<letter>\w)"
)
_DISMISSED_BEFORE = re.compile(
    r"(?:\bnot|n't|than|unlike|except|out|eliminat\w+|exclud\w+|instead of|neither|nor)(?: be)? \Z",
    re.IGNORECASE,
)
_DISMISSED_AFTER = re.compile(
    r"[).:]? (?:(?:- )?(?i:incorrect|wrong)|(?:is|are|seems|would be) (?:also |clearly )?"
    r"(?:not|wrong|incorrect|false|too|unlikely|impossible|out|ruled out|eliminated)"
    r"|isn't|doesn't|does not|can't|cannot|can be (?:ruled out|eliminated)|fails)\b"
)
# In "B, and A is a distractor", A begins a new clause.
_SAID_OF = re.compile(
    r"\)?(?: and [A-Z])? (?:is|are|would|does|can|fails)\b(?! (?:also|both|correct|right))"
)
_CHOSEN_BEFORE = re.compile(
    r"(?:\b(?:so|thus|hence|therefore|choose|pick|select|go with|going with|leaves|leaving|say"
    r"|think|it's|it is|must be|to be|(?:option|choice) is|corresponds to|matches"
    r"|(?:correct|best|closest|right|true) \w+ is|likely|probably|clearly)|选择?)[,:]?\s*\Z",
    re.IGNORECASE,
)
_CHOSEN_AFTER = re.compile(
    r"\)? (?:is|seems|must be|would be) (?:also )?(?:the |my )?(?:only |most )?"
    r"(?:correct|right|best|answer|final|true|accurate|appropriate|likely)\b"
)
_CALLED_CORRECT = re.compile(r"\)? is (?:also )?correct\b(?! answer| choice| option| only)")
_LISTED_OPTION = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)$", re.MULTILINE)


@dataclass(frozen=True)
class ChoiceReference:
    letter: str  # the right one
    schema: str | None = None
    options: dict[str, str] = field(default_factory=dict)  # as the prompt lists them


def read_letter(task: Task) -> ChoiceReference:
    answers = given_answers(task)
    if len(answers) != 1 or not isinstance(answers[0], str):
        raise malformed(task, "one letter")
    text = final_answer(answers[0], None)
    if not (found := re.fullmatch(r"\(?([A-Za-z])[.)]?|\(?([A-Z])[.):] .+", text)):
        raise malformed(task, "one letter")
    return _reference(task, (found[1] or found[2]).upper(), read_schema(task))


def single_choice(completion: str, reference: ChoiceReference) -> bool:
    return _choice(completion, reference) == reference.letter


def read_mqa(task: Task) -> ChoiceReference | NotApplicable:
    if task.columns.get("task_type") != "mqa":
        return NOT_APPLICABLE
    text = task.answer if isinstance(task.answer, str) else ""
    if (letter := _choice(text, ChoiceReference(""))) is None:
        raise malformed(task, "a letter")
    return _reference(task, letter, "answer")


def _reference(task: Task, letter: str, schema: str | None) -> ChoiceReference:
    options: dict[str, str] = {}
    for label, text in _LISTED_OPTION.findall(last_question(task)):
        if label == "A":  # the lists of worked examples come before the question's own
            options = {}
        if label == chr(ord("A") + len(options)):
            options[label] = _folded(text)
    return ChoiceReference(
        letter, schema, options if letter in options and len(options) > 1 else {}
    )


def _choice(completion: str, reference: ChoiceReference) -> str | None:
    for statement in statements(completion, reference.schema):
        if not statement.text:  # it was cut off, or is one of two
            return None
        if statement.mark == "cue" and re.match(r"(?i)none\b", statement.text):
            options = reference.options.items()
            return next((letter for letter, text in options if text.startswith("none")), None)
        if letters := _letters(statement, reference.options):
            return letters.pop() if len(letters) == 1 else None
    return None


def _letters(statement: Statement, options: dict[str, str]) -> set[str]:
    """Return the letters that a statement gives: several if it hedges."""
    text = statement.text
    if len(text) > 2 * _PASSAGE:
        text = f"{text[:_PASSAGE].rpartition(' ')[0]}\n{text[-_PASSAGE:].partition(' ')[2]}"
    bold = set(re.findall(r"\*\*\(?([A-Z])(?:[.)][^*\n]*)?\*\*", text))
    text = _MARKUP.sub("", without_fonts(text).replace("\\ ", " ").translate(_WIDE)).strip()
    text = _QUOTED.sub(r"\1", re.sub(r"[ \t]+", " ", text))
    text = _SMALL_LETTER.sub(lambda found: found[1] + found[2].upper(), text)
    sentence = first_sentence(text) if statement.mark == "cue" else text
    named_by_text = {label for label, option in options.items() if option == _folded(sentence)}
    if named_by_text and not re.fullmatch(r"\(?[A-Z][.)]?", sentence):
        return named_by_text
    mentions = [each for each in _MENTION.finditer(text) if _is_choice(each, options)]
    opens = mentions and mentions[0].start() == 0 and not _is_dismissed(mentions[0])
    if statement.mark in ("box", "cue") and opens:
        return _with_alternatives(mentions[0], options)
    if statement.mark == "cue":
        # "Answer:" may open a discussion, which is then read as a reply without a cue.
        inside = [each for each in mentions if each.start() < len(sentence)]
        named = [each for each in inside if each["named"] or each["enclosed"]]
        return (
            _remaining_letters(mentions, bold, options) if named or _conclusion(inside) else set()
        )
    return _remaining_letters(mentions, bold, options)


def _remaining_letters(
    mentions: list[re.Match[str]], bold: set[str], options: dict[str, str]
) -> set[str]:
    """Return the letters that a discussion does not rule out."""
    dismissed = {_letter(each): _is_dismissed(each) for each in mentions}
    remaining = [each for each in mentions if not dismissed[_letter(each)]]
    if not remaining:
        return set()
    if chosen := _conclusion(remaining):
        if _CALLED_CORRECT.match(_after(chosen)) and not _CHOSEN_BEFORE.search(_before(chosen)):
            also = {_letter(each) for each in remaining if _CALLED_CORRECT.match(_after(each))}
            return also | _with_alternatives(chosen, options)
        return _with_alternatives(chosen, options)
    labels = [each for each in mentions if re.search(r"(?:\A|\n)[-• ]*\Z", _before(each))]
    labels = [each for each in labels if each["enclosed"] or re.match(r"[.):\n]|\Z", _after(each))]
    last = remaining[-1]
    if last in labels and not _after(last).strip(".) ") and len(remaining) > 1:
        earlier = [each for each in labels[:-1] if _after(each).startswith("\n")]
        return {_letter(each) for each in (*earlier, last)}  # a last line that is only a letter
    if (
        len(labels) == 1
        and labels[0] in remaining
        and not re.search(r" [A-Z]\)", _after(labels[0]))
    ):
        return _with_alternatives(labels[0], options)
    letters = {_letter(each) for each in remaining}
    return letters & bold or letters


def _conclusion(mentions: list[re.Match[str]]) -> re.Match[str] | None:
    for each in reversed(mentions):
        is_label = (each["named"] or "").rstrip().endswith(":")
        is_chosen = _CHOSEN_BEFORE.search(_before(each)) or _CHOSEN_AFTER.match(_after(each))
        if (is_label or is_chosen) and not _is_dismissed(each):
            return each
    return None


def _with_alternatives(mention: re.Match[str], options: dict[str, str]) -> set[str]:
    """Add the letter that is offered beside this one, as in "B or C" and "(B) cat, (C) dog"."""
    letters, rest = {_letter(mention)}, _after(mention)
    if earlier := re.search(r"\b([A-Z])\)?(?: or | and |/)\Z", _before(mention)):
        letters.add(earlier[1])
    # An option's own text may name letters, as "C. Both A and B" does, but not as labels.
    words_follow = re.match(r"[.):]? (?!(?i:or|and|maybe|perhaps)\b)", rest)
    has_text = words_follow and (mention["enclosed"] or rest[0] != " ")
    rest = rest.removeprefix(")")
    if re.match(r" \([A-Z] and [A-Z]", rest):  # "D (A and B are both true)"
        return letters
    also = (_ANOTHER_LABEL if has_text else _ALSO).match(rest)
    if also and not _SAID_OF.match(rest, also.end("letter")):
        letter = also["letter"].upper()
        is_word = letter in "AI" and _PROSE_FOLLOWS.match(rest, also.end("letter"))
        if not is_word and (letter in options or not options):
            letters.add(letter)
    return letters


def _is_choice(mention: re.Match[str], options: dict[str, str]) -> bool:
    letter = _letter(mention)
    if options and letter not in options:
        return False
    if mention["named"] or mention["enclosed"]:
        return True
    before = _before(mention)
    if re.search(r"\d \Z|\b(?i:vitamin|type|plan|point|part|hepatitis|group|class) \Z", before):
        return False
    may_be_word = letter == "I" or (letter == "A" and re.search(r"(?:\A|[.?!:\n])\s*\Z", before))
    return not (may_be_word and _PROSE_FOLLOWS.match(_after(mention)))


def _is_dismissed(mention: re.Match[str]) -> bool:
    return bool(
        _DISMISSED_BEFORE.search(_before(mention)) or _DISMISSED_AFTER.match(_after(mention))
    )


def _letter(mention: re.Match[str]) -> str:
    return (mention["enclosed"] or mention["bare"]).upper()


def _before(mention: re.Match[str]) -> str:
    return mention.string[max(0, mention.start() - 30) : mention.start()]


def _after(mention: re.Match[str]) -> str:
    return mention.string[mention.end() : mention.end() + 200]


def _folded(text: str) -> str:
    return " ".join(_MARKUP.sub("", without_fonts(text)).casefold().split()).removesuffix(".")
