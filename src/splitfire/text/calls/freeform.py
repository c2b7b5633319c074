"""Writes the rules that hold a freeform tool's text to the client's regular expression or Lark grammar.

llguidance's lexer takes the longest match, and never goes back. In a JSON string, `/.*/` would take the backslash
of the `\\n` that follows it, and then be stuck. So a grammar without recursion becomes one terminal, which has no such
seams. In any other grammar, a terminal that could go on with an escape is cut before that escape.
"""

from splitfire.text.calls.formats import MARKER, Syntax
from splitfire.text.calls.tags import between_tags, tagged
from splitfire.text.conversation import InputGrammar
from splitfire.text.grammars.lark_source import LarkGrammar, read_lark
from splitfire.text.grammars.regexes import (
    Alternation,
    Characters,
    Concatenation,
    Node,
    Repeat,
    Symbol,
    children,
    match_tree,
    minus,
    ranges_of,
)
from splitfire.text.grammars.rules import QUOTE, Rules, repeated
from splitfire.text.grammars.spelling import MAY_ESCAPE, literal, terminal, without


def input_value(grammar: InputGrammar, syntax: Syntax, rules: Rules) -> str:
    """Return an expression for the text as an argument's value, with its ending. Raises ValueError with the reason."""
    tree: Node
    if grammar.syntax == "regex":
        tree = match_tree(grammar.definition, ascii_classes=True)
    else:
        lark = read_lark(grammar.definition)
        trees = _Trees(lark)
        try:
            tree = Concatenation([trees.of(Symbol("start"), in_rule=True), trees.ignored])
        except _RecursiveError:
            name = _RecursiveRules(lark, syntax, rules).value()
            rules.to_walk[rules.grammar(name)] = None
            return name
    if syntax.quote:
        return f"{QUOTE} {rules.terminal(terminal(tree, in_json=False), needs_walk=True)} {QUOTE}"
    if syntax.raw_strings:
        return raw_value(terminal(tree, in_json=False), syntax, rules, needs_walk=True)
    return rules.terminal(rf'"\"" {terminal(tree, in_json=True)} "\""', needs_walk=True)


def raw_value(texts: str, syntax: Syntax, rules: Rules, *, needs_walk: bool) -> str:
    """Return an expression for a string without quotes, and its ending.

    If the ending has no token, they are one terminal, and the string cannot contain the ending, so that the lexer
    knows where the string stops.
    """
    if syntax.has_tokens:
        return between_tags("", texts, syntax.after_value, rules, needs_walk=needs_walk)
    without_ending = _no_line_starts(syntax.after_value.strip())
    return rules.terminal(f"(({texts}) & {without_ending}) {literal(syntax.after_value)}", needs_walk=needs_walk)


def _no_line_starts(text: str) -> str:
    """Return a terminal for any text in which no line starts with `text`.

    It is written without negation, which together with a limit on length would exhaust llguidance's lexer.
    """
    line = ""
    for character in reversed(text):
        code = f"\\x{ord(character):02x}"
        # The line differs at this character, or it has the character and differs at a later one.
        differs_later = f"|{code}{line}" if line else ""
        line = f"(?:[^{code}\\n][^\\n]*{differs_later})?"
    return f"/{line}(?:\\n{line})*/"


class _RecursiveError(ValueError):
    pass


class _Trees:
    """Replaces the names in a grammar's trees by what they stand for."""

    def __init__(self, grammar: LarkGrammar) -> None:
        self._grammar = grammar
        self._known: dict[str, Node | None] = {}  # None while a name is being replaced
        self.skips = [self.of(node, in_rule=False) for node in grammar.ignored]
        self.ignored: Node = Repeat(Alternation(self.skips), 0, None) if self.skips else Concatenation([])

    def of(self, node: Node, *, in_rule: bool) -> Node:
        """Return a tree without names. In a rule, ignored text may come before each terminal."""
        if isinstance(node, Symbol):
            tree = self._named(node.name, in_rule)
            return Concatenation([self.ignored, tree]) if in_rule and node.name in self._grammar.terminals else tree
        parts = [self.of(child, in_rule=in_rule) for child in children(node)]
        if isinstance(node, Repeat):
            return Repeat(parts[0], node.least, node.most)
        if isinstance(node, Characters):
            return node
        return Concatenation(parts) if isinstance(node, Concatenation) else Alternation(parts)

    def _named(self, name: str, in_rule: bool) -> Node:
        is_rule = in_rule and name in self._grammar.rules
        if not is_rule and name not in self._grammar.terminals:
            raise ValueError(f"it uses {name[:40]}, which is not {'defined' if in_rule else 'a terminal'}")
        if name not in self._known:
            self._known[name] = None
            definitions = self._grammar.rules if is_rule else self._grammar.terminals
            self._known[name] = self.of(definitions[name], in_rule=is_rule)
        if tree := self._known[name]:
            return tree
        raise _RecursiveError(f"{name[:40]} contains itself, which only a rule may")


class _RecursiveRules:
    """Writes a grammar rule by rule."""

    def __init__(self, grammar: LarkGrammar, syntax: Syntax, rules: Rules) -> None:
        self._grammar = grammar
        self._trees = _Trees(grammar)
        self._syntax = syntax
        self._rules = rules
        self._names = {name: rules.new_name() for name in grammar.rules}
        self._terminals: dict[str, str] = {}
        # A terminal must not run on into these: the first character of a raw string's ending, or what may be escaped.
        self._in_json = not syntax.raw_strings and not syntax.quote
        self._ending_start = MARKER.split(syntax.after_value)[0][:1] if syntax.has_tokens else syntax.after_value[:1]
        self._seams = MAY_ESCAPE if self._in_json else ranges_of(self._ending_start)
        self._ignored = ""
        if self._trees.skips:
            self._ignored = rules.rule(f"({' | '.join(map(self._cut, self._trees.skips))})*")

    def value(self) -> str:
        for name, node in self._grammar.rules.items():
            self._rules.define(self._names[name], self._expression(node))
        text = f"{self._names['start']} {self._ignored}"
        if self._syntax.quote:
            return self._rules.rule(f"{QUOTE} {text} {QUOTE}")
        if self._in_json:
            return self._rules.rule(rf'"\"" {text} "\""')
        rest = self._syntax.after_value.removeprefix(self._ending_start)
        ending = tagged(rest, self._rules) if self._syntax.has_tokens else literal(rest)
        return self._rules.rule(f"{text} {literal(self._ending_start)} {ending}")

    def _expression(self, node: Node) -> str:
        if isinstance(node, Symbol):
            if node.name not in self._names and node.name not in self._terminals:
                pieces = self._cut(self._trees.of(node, in_rule=False))
                self._terminals[node.name] = self._rules.rule(f"{self._ignored} {pieces}")
            return self._names.get(node.name) or self._terminals[node.name]
        parts = [self._expression(child) for child in children(node)]
        if isinstance(node, Repeat):
            return repeated(parts[0], node.least, node.most) or '""'
        return f"({(' | ' if isinstance(node, Alternation) else ' ').join(parts)})" if parts else '""'

    def _cut(self, node: Node, before: tuple[Node, ...] = ()) -> str:
        """Return an expression for the trees `before` and then `node`, which is cut wherever it could end at a seam."""
        self._rules.spend(1 + len(before))
        if not self._may_end_at_seam(node):
            return self._lexeme(Concatenation([*before, node]))
        if isinstance(node, Concatenation):
            *first, last = node.items
            if first and self._may_be_empty(last) and self._may_end_at_seam(Concatenation(first)):
                return f"{self._cut(Concatenation(first), before)} {self._cut(last)}"
            return self._cut(last, (*before, *first))
        if isinstance(node, Alternation):
            return f"({' | '.join(self._cut(option, before) for option in node.options)})"
        assert isinstance(node, Repeat)
        item = node.item
        while isinstance(item, Concatenation) and len(item.items) == 1:
            item = item.items[0]
        if not isinstance(item, Characters) or node.most is not None:
            return f"{self._lexeme(Concatenation([*before]))} {repeated(self._cut(item), node.least, node.most)}"
        plain = Characters(minus(item.ranges, self._seams))
        seam = Characters(minus(item.ranges, plain.ranges))
        run = self._lexeme(Repeat(plain, 0, None))
        forced = Repeat(item, max(node.least - 1, 0), max(node.least - 1, 0))
        starts = [self._lexeme(Concatenation([*before, forced, Repeat(plain, min(node.least, 1), None)]))]
        if node.least:
            starts.append(f"{self._lexeme(Concatenation([*before, forced, seam]))} {run}")
        return f"({' | '.join(starts)}) ({self._lexeme(seam)} {run})*"

    def _may_end_at_seam(self, node: Node) -> bool:
        """Whether the tree ends in a repeat that has a seam's character in it."""
        self._rules.spend(1)
        if isinstance(node, Repeat):
            return node.least != node.most and self._has_seam(node.item)
        if isinstance(node, Concatenation):
            for item in reversed(node.items):
                if self._may_end_at_seam(item):
                    return True
                if not self._may_be_empty(item):
                    break
            return False
        return any(map(self._may_end_at_seam, children(node)))

    def _may_be_empty(self, node: Node) -> bool:
        self._rules.spend(1)
        if isinstance(node, Characters):
            return False
        if isinstance(node, Repeat) and not node.least:
            return True
        return (any if isinstance(node, Alternation) else all)(map(self._may_be_empty, children(node)))

    def _has_seam(self, node: Node) -> bool:
        self._rules.spend(1)
        if isinstance(node, Characters):
            return minus(node.ranges, self._seams) != node.ranges
        return any(map(self._has_seam, children(node)))

    def _lexeme(self, node: Node) -> str:
        body = terminal(node, in_json=self._in_json)
        if body == '""':
            return body
        if self._syntax.raw_strings and not self._syntax.has_tokens:
            body += f" & {without(self._syntax.after_value.strip())}"
        return self._rules.terminal(body)
